//! The message rows as SVG: a picture for each transport, with a panel of ratios for each test.

use super::comparison::{Comparison, Cores};
use super::row::{LIBUCP, RUST, size_name};

const PANEL: [f64; 2] = [440.0, 220.0];
/// Around a panel's axes: left, top, right and bottom.
const MARGINS: [f64; 4] = [56.0, 32.0, 24.0, 28.0];
const LEGEND_HEIGHT: f64 = 36.0;

/// Each curve's results, colour and dashes. The colours differ with any kind of colour vision.
const CURVES: [(&str, Cores, &str, &str); 4] = [
    (LIBUCP, Cores::Near, "#0072b2", "none"),
    (LIBUCP, Cores::Far, "#0072b2", "5 4"),
    (RUST, Cores::Near, "#d55e00", "none"),
    (RUST, Cores::Far, "#d55e00", "5 4"),
];

/// A file name and a picture for each transport that has a test at four sizes or more.
pub(super) fn all(results: &[Comparison]) -> Vec<(String, String)> {
    let results: Vec<_> = results.iter().filter(|it| it.peer.is_some()).collect();
    let series = results.chunk_by(|a, b| a.series_and_size().0 == b.series_and_size().0);
    let series = series.filter(|series| series.chunk_by(|a, b| a.bytes == b.bytes).count() >= 4);
    let pictures = ["shm", "tcp"].map(|transport| {
        let panels = Vec::from_iter(series.clone().filter(|it| it[0].row.starts_with(transport)));
        (!panels.is_empty()).then(|| (format!("{transport}.svg"), picture(&panels)))
    });
    pictures.into_iter().flatten().collect()
}

/// Two panels to a line.
fn picture(panels: &[&[&Comparison]]) -> String {
    let (width, height) =
        (2.0 * PANEL[0], LEGEND_HEIGHT + panels.len().div_ceil(2) as f64 * PANEL[1]);
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}""#)
            + r#" font-family="sans-serif" font-size="13">"#,
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        text([width - MARGINS[2], 26.0], "end", "ratio to UCX, by size in bytes"),
    ];
    for (index, (label, cores, ..)) in CURVES.iter().enumerate() {
        let x = MARGINS[0] + 140.0 * index as f64;
        parts.push(curve(index, &[[x, 21.0], [x + 28.0, 21.0]]));
        parts.push(text([x + 36.0, 26.0], "start", &format!("{label}, {}", cores.name())));
    }
    for (index, series) in panels.iter().enumerate() {
        let (column, line) = ((index % 2) as f64, (index / 2) as f64);
        parts.extend(panel(series, [column * PANEL[0], LEGEND_HEIGHT + line * PANEL[1]]));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// Both axes are logarithmic. A curve joins the medians, in a band between the quartiles.
fn panel(series: &[&Comparison], [x, y]: [f64; 2]) -> Vec<String> {
    let [left, top] = [x + MARGINS[0], y + MARGINS[1]];
    let [right, bottom] = [x + PANEL[0] - MARGINS[2], y + PANEL[1] - MARGINS[3]];
    let (first, last) = (series[0].bytes, series[series.len() - 1].bytes);
    let powers = || series.iter().flat_map(|it| &it.peer).flat_map(|it| it.ratios.map(f64::log2));
    let (low, high) = (powers().fold(-1.0, f64::min).floor(), powers().fold(1.0, f64::max).ceil());
    let place = |bytes: usize, ratio: f64| {
        let across = (bytes as f64 / first as f64).log(last as f64 / first as f64);
        let up = (ratio.log2() - low) / (high - low);
        [left + across * (right - left), bottom - up * (bottom - top)]
    };
    let grid =
        |path: String, colour| format!(r#"<path d="{path}" fill="none" stroke="{colour}"/>"#);

    let mut parts = vec![text([left, top - 10.0], "start", series[0].series_and_size().0)];
    for bytes in (first.ilog2()..=last.ilog2()).rev().step_by(2).map(|power| 1 << power) {
        let [x, _] = place(bytes, 1.0);
        parts.push(grid(format!("M{x:.0} {top}V{bottom}"), "#e2e2e2"));
        parts.push(text([x, bottom + 18.0], "middle", &size_name(bytes)));
    }
    for ratio in (low as i32..=high as i32).map(|power| 2_f64.powi(power)) {
        let [_, y] = place(first, ratio);
        parts.push(grid(
            format!("M{left} {y:.0}H{right}"),
            if ratio == 1.0 { "#222" } else { "#e2e2e2" },
        ));
        parts.push(text([left - 6.0, y + 4.0], "end", &ratio.to_string()));
    }
    for (index, &(label, cores, colour, _)) in CURVES.iter().enumerate() {
        let results = series.iter().filter(|it| it.label == label && it.cores == Some(cores));
        let [lower, medians, mut upper] = [0, 1, 2].map(|quartile| {
            let point =
                |it: &&Comparison| Some(place(it.bytes, it.peer.as_ref()?.ratios[quartile]));
            Vec::from_iter(results.clone().filter_map(point))
        });
        upper.reverse();
        let band = points(&[lower, upper].concat());
        parts.push(format!(r#"<polygon points="{band}" fill="{colour}" opacity="0.15"/>"#));
        parts.push(curve(index, &medians));
        let dot = |[x, y]: [f64; 2]| {
            format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.4" fill="{colour}"/>"#)
        };
        parts.push(medians.into_iter().map(dot).collect());
    }
    parts
}

fn points(points: &[[f64; 2]]) -> String {
    Vec::from_iter(points.iter().map(|[x, y]| format!("{x:.1},{y:.1}"))).join(" ")
}

fn curve(index: usize, through: &[[f64; 2]]) -> String {
    let (.., colour, dashes) = CURVES[index];
    format!(r#"<polyline points="{}" fill="none" stroke="{colour}""#, points(through))
        + &format!(r#" stroke-width="2" stroke-linejoin="round" stroke-dasharray="{dashes}"/>"#)
}

fn text([x, y]: [f64; 2], anchor: &str, text: &str) -> String {
    format!(r##"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="#222">{text}</text>"##)
}

#[cfg(test)]
mod tests {
    use super::super::comparison::tests::example;
    use super::*;

    #[test]
    fn the_extremes_land_in_the_corners() {
        let parts = panel(&[&example(8, 0.25), &example(1024, 8.0)], [0.0; 2]);
        assert!(parts.concat().contains(r#"points="56.0,192.0 416.0,32.0""#), "{parts:?}");
    }
}
