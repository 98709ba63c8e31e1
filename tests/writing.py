"""A set of labels as each tool would save it. `labels` maps a file name to its size and boxes."""

import json
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from pcb_models.inspection.images import write_image


def pictures(root, labels):
    for number, (name, ((width, height), _)) in enumerate(labels.items()):
        noise = np.random.default_rng(number).integers(256, size=(height, width), dtype=np.uint8)
        write_image(root / "images" / name, noise)


def save(file, text):
    """As Windows does."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8-sig", newline="\r\n")


def classes_of(labels):
    return sorted({box.name for _, boxes in labels.values() for box in boxes})


def stem(name):
    return name.rpartition(".")[0]


def coco(root, labels):
    classes, images, annotations = classes_of(labels), [], []
    for number, (name, ((width, height), boxes)) in enumerate(labels.items()):
        images.append(
            {"id": number, "file_name": f"D:\\old\\{name}", "width": width, "height": height}
        )
        annotations += [
            {
                "image_id": number,
                "category_id": classes.index(n),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for x1, y1, x2, y2, n in boxes
        ]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    save(root / "result.JSON", json.dumps(content, indent=1, ensure_ascii=False))


def voc(root, labels):
    for name, ((width, height), boxes) in labels.items():
        objects = "".join(
            f"<object><name>{escape(n)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for x1, y1, x2, y2, n in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        save(root / f"xml/{stem(name)}.XML", f"<annotation>{size}{objects}</annotation>")


def yolo(root, labels, polygons=False):
    classes = classes_of(labels)
    for name, (size, boxes) in labels.items():
        lines = []
        for box in boxes:
            x1, y1, x2, y2 = np.divide(box[:4], size * 2)
            middle = (x1 + x2) / 2, (y1 + y2) / 2
            values = (
                (x1, middle[1], middle[0], y1, x2, y2) if polygons else (*middle, x2 - x1, y2 - y1)
            )
            lines.append(f"{classes.index(box.name)} " + " ".join(f"{v:.6f}" for v in values))
        save(root / f"labels/{stem(name)}.txt", "\n\n".join(lines))
    if polygons:
        save(root / "classes.txt", "\n".join(classes) + "\n\n")
    else:
        save(root / "data.yaml", f"train: /gone\nnames: {json.dumps(classes, ensure_ascii=False)}")


def yolo_polygons(root, labels):
    yolo(root, labels, polygons=True)


def cvat(root, labels):
    images = []
    for name, ((width, height), boxes) in labels.items():
        shapes = [
            f'<box label={quoteattr(n)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
            if number % 2
            else f'<polygon label={quoteattr(n)} points="{x1},{y2};{x1},{y1};{x2},{y1}"/>'
            for number, (x1, y1, x2, y2, n) in enumerate(boxes)
        ]
        head = f'<image name={quoteattr(name)} width="{width}" height="{height}">'
        images.append(f'{head}{"".join(shapes)}<tag label="seen"/></image>')
    save(root / "annotations.xml", "<annotations>{}</annotations>".format("\n".join(images)))


def labelme(root, labels):
    for name, ((width, height), boxes) in labels.items():
        shapes = [
            {"label": n, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"}
            for x1, y1, x2, y2, n in boxes
        ]
        content = {"shapes": shapes, "imagePath": "..\\gone.png", "imageWidth": width}
        save(root / f"images/{stem(name)}.json", json.dumps(content | {"imageHeight": height}))


def label_studio(root, labels):
    tasks = []
    for name, ((width, height), boxes) in labels.items():
        results = [
            {
                "type": "rectanglelabels",
                "original_width": width,
                "original_height": height,
                "value": {
                    "x": x1,
                    "y": y1,
                    "width": x2 - x1,
                    "height": y2 - y1,
                    "rectanglelabels": [n],
                },
            }
            for x1, y1, x2, y2, n in (box.scaled(100 / width, 100 / height) for box in boxes)
        ]
        link = f"/data/upload/3/0badcafe-{name.replace(' ', '%20')}"
        annotations = [{"result": [], "was_cancelled": True}, {"result": results}]
        tasks.append({"data": {"image": link}, "annotations": annotations})
    save(root / "project-3.json", json.dumps(tasks))


def deeppcb(root, labels):
    """Its images must be called NAME_test, and its classes are fixed."""
    order = ["open", "short", "mousebite", "spur", "copper", "pin-hole"]
    stems = [stem(name).removesuffix("_test") for name in labels]
    for own, (_, boxes) in zip(stems, labels.values(), strict=True):
        rows = [" ".join(map(str, [*box[:4], order.index(box.name) + 1])) for box in boxes]
        save(root / f"not/{own}.txt", "\n".join(rows))
    save(root / "trainval.txt", "".join(f"images/{own}.jpg not/{own}.txt\n" for own in stems))


WRITERS = [coco, voc, yolo, yolo_polygons, cvat, labelme, label_studio]
