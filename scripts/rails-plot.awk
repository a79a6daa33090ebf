# Draws the samples of `scripts/rails plot`, each a time and the bytes that two rails have brought, up to `top` Mb/s.
function x(seconds) { return 70 + seconds * 70 }
function y(rate) { return 290 - rate / top * 250 }
function label(left, bottom, anchor, text, colour) {
    printf "<text x='%.0f' y='%.0f' text-anchor='%s' fill='%s'>%s</text>\n", left, bottom, anchor, colour, text
}
function rule(x1, y1, x2, y2, colour) {
    printf "<path d='M%.0f %.0fL%.0f %.0f' stroke='%s'/>\n", x1, y1, x2, y2, colour
}
NR == 1 { start = $1 }
NR == 21 { marks["rail 0 is cut"] = $1 - start }
NR == 51 { marks["it returns"] = $1 - start }
NR > 1 {
    rates[2] = ($2 - last[2]) * 8e-6 / ($1 - last[1])
    rates[3] = ($3 - last[3]) * 8e-6 / ($1 - last[1])
    rates[1] = rates[2] + rates[3]
    for (line = 1; line <= 3; line++) points[line] = points[line] sprintf("%.0f,%.0f ", x($1 - start), y(rates[line]))
}
{ split($0, last) }
END {
    print "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='340' font-family='sans-serif' font-size='14'>"
    print "<rect width='760' height='340' fill='white'/>"
    for (step = 0; step <= 5; step++) {
        rule(x(0), y(top * step / 5), x(9), y(top * step / 5), "#ddd")
        label(x(0) - 8, y(top * step / 5) + 5, "end", top * step / 5, "black")
    }
    for (second = 0; second <= 9; second++) label(x(second), y(0) + 20, "middle", second, "black")
    label(x(4.5), y(0) + 40, "middle", "seconds", "black")
    label(x(0) - 8, y(top) - 18, "end", "Mb/s", "black")
    for (mark in marks) {
        rule(x(marks[mark]), y(0), x(marks[mark]), y(top) - 10, "gray")
        label(x(marks[mark]), y(top) - 18, "middle", mark, "black")
    }
    split("black #0072b2 #d55e00", colours)
    split("both,rail 0,rail 1", names, ",")
    for (line = 1; line <= 3; line++) {
        printf "<polyline points='%s' fill='none' stroke='%s' stroke-width='2'/>\n", points[line], colours[line]
        label(x(9) + 8, y(top) + 18 * line + 30, "start", names[line], colours[line])
    }
    print "</svg>"
}
