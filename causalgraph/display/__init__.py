"""Text, tables, plots and progress bars from plain frames and arrays, and their colours."""

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
TREATED = "#D55E00"
CONTROL = "#0072B2"
ACCENT = "#009E73"
MUTED = "#777777"
