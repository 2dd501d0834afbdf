//! Latency and bandwidth against size, as SVG on logarithmic axes. One picture holds one placement.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::row::{Row, size_name};
use super::samples::Results;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 440.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 150.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = HEIGHT - 50.0;
/// Told apart with any kind of colour vision.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#e69f00", "#777777", "#009e73", "#cc79a7"];

/// A contender's label, and its figure at each size.
type Curve<'a> = (&'a str, Vec<(usize, f64)>);

/// Writes a file for each plot that has two points or more, and returns their paths.
pub(super) fn draw(rows: &[Row], results: &Results, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut plots: BTreeMap<_, Vec<Curve<'_>>> = BTreeMap::new();
    for row in rows {
        let (Some((plot, bytes)), Some(record)) = (&row.point, results.get(&row.name)) else {
            continue;
        };
        let mut placements = record.placements();
        placements.dedup_by_key(|at| at.is_near());
        for at in placements {
            let cores = if at.is_near() { "near" } else { "far" };
            let curves = plots.entry((plot, cores, row.unit.symbol)).or_default();
            for label in row.contenders.iter().map(|it| it.label.as_str()) {
                let Some(value) = at.median(label).filter(|&value| value > 0.0) else { continue };
                match curves.iter_mut().find(|curve| curve.0 == label) {
                    Some((_, points)) => points.push((*bytes, value)),
                    None => curves.push((label, vec![(*bytes, value)])),
                }
            }
        }
    }
    plots.retain(|_, curves| curves.iter().any(|(_, points)| points.len() > 1));
    let write = |((plot, cores, unit), curves): ((&String, _, _), Vec<Curve<'_>>)| {
        let path = folder.join(format!("{}-{cores}.svg", plot.replace('/', "-")));
        let picture = svg(&format!("{plot} in {unit}, cores {cores}"), &curves);
        std::fs::write(&path, picture)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    };
    plots.into_iter().map(write).collect()
}

fn svg(title: &str, curves: &[Curve<'_>]) -> String {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let bounds = |values: Vec<f64>| {
        let low = values.iter().copied().fold(f64::INFINITY, f64::min).floor();
        (low, values.into_iter().fold(low + 1.0, f64::max).ceil())
    };
    let (x_low, x_high) =
        bounds(points().map(|&(bytes, _)| (bytes.max(1) as f64).log2()).collect());
    let (y_low, y_high) = bounds(points().map(|&(_, value)| value.log10()).collect());
    let x = |log: f64| LEFT + (log - x_low) / (x_high - x_low) * (RIGHT - LEFT);
    let y = |log: f64| BOTTOM - (log - y_low) / (y_high - y_low) * (BOTTOM - TOP);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        format!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
        )
    };
    let grid = |path: String| format!(r##"<path d="{path}" stroke="#ddd"/>"##);

    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}""#),
        r#" font-family="sans-serif" font-size="13">"#.into(),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(LEFT, TOP - 20.0, "start", "black", title),
        text((LEFT + RIGHT) / 2.0, HEIGHT - 10.0, "middle", "black", "bytes"),
    ];
    let step = ((x_high - x_low) / 13.0).ceil() as usize;
    for power in (x_low as u32..=x_high as u32).step_by(step) {
        let x = x(power.into());
        parts.push(grid(format!("M{x:.0} {TOP}V{BOTTOM}")));
        parts.push(text(x, BOTTOM + 18.0, "middle", "black", &size_name(1 << power)));
    }
    for power in y_low as i32..=y_high as i32 {
        let (y, decimals) = (y(power.into()), (-power).max(0) as usize);
        parts.push(grid(format!("M{LEFT} {y:.0}H{RIGHT}")));
        let label = format!("{:.decimals$}", 10_f64.powi(power));
        parts.push(text(LEFT - 8.0, y + 4.0, "end", "black", &label));
    }
    for (index, ((label, points), colour)) in curves.iter().zip(COLOURS.iter().cycle()).enumerate()
    {
        let mut line = String::new();
        for &(bytes, value) in points {
            let (x, y) = (x((bytes.max(1) as f64).log2()), y(value.log10()));
            line += &format!("{x:.1},{y:.1} ");
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#));
        }
        let style = format!(r#"fill="none" stroke="{colour}" stroke-width="2""#);
        parts.push(format!(r#"<polyline points="{}" {style}/>"#, line.trim_end()));
        parts.push(text(RIGHT + 16.0, TOP + 10.0 + 20.0 * index as f64, "start", colour, label));
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extremes_land_in_the_corners() {
        let picture = svg("a < b", &[("rucx", vec![(8, 0.1), (1024, 10.0)])]);
        let corners = format!("points=\"{LEFT:.1},{BOTTOM:.1} {RIGHT:.1},{TOP:.1}\"");
        assert!(picture.contains(&corners) && picture.contains("a &lt; b"), "{picture}");
    }
}
