"""Building blocks shared by the backbones, necks and heads."""
