//! Latency and bandwidth against size, as SVG. The `compare` example compiles this file too.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

/// They stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    BLACK,
];

pub struct Point {
    pub size: usize,
    /// Microseconds.
    pub latency: f64,
    /// MB/s.
    pub bandwidth: f64,
}

/// A line's name, and its points in order of size.
pub type Line = (String, Vec<Point>);

/// A power of two as `64` or `16K`, and nothing for what lies between.
fn size_name(exponent: f64) -> String {
    if (exponent - exponent.round()).abs() > 1e-6 {
        return String::new();
    }
    let exponent = exponent.round() as usize;
    format!("{}{}", 1 << (exponent % 10), ["", "K", "M", "G"][(exponent / 10).min(3)])
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    unit: &str,
    lines: &[Line],
    figure: fn(&Point) -> f64,
) -> Result<()> {
    let places = |points: &[Point]| {
        let shown = points.iter().filter(|point| figure(point).is_normal());
        shown.map(|point| ((point.size as f64).log2(), figure(point))).collect::<Vec<_>>()
    };
    let all: Vec<_> = lines.iter().flat_map(|(_, points)| places(points)).collect();
    let ends =
        |pick: fn(&(f64, f64)) -> f64| all.iter().map(pick).reduce(f64::min).zip(all.iter().map(pick).reduce(f64::max));
    let ((left, right), (low, high)) = ends(|at| at.0).zip(ends(|at| at.1)).context("no test gave a figure")?;
    let mut chart = ChartBuilder::on(area)
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(left.floor()..right.ceil().max(left + 1.0), (low / 3.2..high * 3.2).log_scale())?;
    (chart.configure_mesh().x_desc("bytes").y_desc(unit).label_style(("sans-serif", 15)))
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .x_label_formatter(&|exponent| size_name(*exponent))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    for ((name, points), colour) in lines.iter().zip(COLOURS.into_iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        (chart.draw_series(LineSeries::new(places(points), style).point_size(3))?)
            .label(name.replace(char::is_control, " "))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE).label_font(("sans-serif", 15)).draw()?)
}

/// Draws the latencies of one set of lines beside the bandwidths of another, which may be the same.
pub fn draw(path: &Path, title: &str, latencies: &[Line], bandwidths: &[Line]) -> Result<()> {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (960, 400)).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) = page.titled(title, ("sans-serif", 20))?.split_horizontally(480);
        panel(&left, "latency, us", latencies, |point| point.latency)?;
        panel(&right, "bandwidth, MB/s", bandwidths, |point| point.bandwidth)?;
        page.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("writing {}", path.display()))
}
