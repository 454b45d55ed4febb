"""The plots' colours, from Okabe and Ito's palette, which colour-blind readers can tell apart."""

BLUE, ORANGE = "#0072B2", "#D55E00"
