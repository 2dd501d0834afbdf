//! The message rows as SVG: a picture for each transport, with a panel of ratios for each test.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::comparison::{Comparison, Cores};
use super::row::{LIBUCP, RUST, size_name};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const PANEL_WIDTH: u32 = 440;
const PANEL_HEIGHT: u32 = 220;
const LEGEND_HEIGHT: u32 = 36;
const FONT: (&str, u32) = ("sans-serif", 15);

/// Each curve's results and colour. The colours differ with any kind of colour vision.
const CURVES: [(&str, Cores, RGBColor); 4] = [
    (LIBUCP, Cores::Near, RGBColor(0x00, 0x72, 0xb2)),
    (LIBUCP, Cores::Far, RGBColor(0x56, 0xb4, 0xe9)),
    (RUST, Cores::Near, RGBColor(0xd5, 0x5e, 0x00)),
    (RUST, Cores::Far, RGBColor(0xe6, 0x9f, 0x00)),
];

/// A file name and a picture for each transport that has a test at four sizes or more.
pub(super) fn all(results: &[Comparison]) -> Result<Vec<(String, String)>> {
    let results: Vec<_> = results.iter().filter(|it| it.peer.is_some()).collect();
    let series = results.chunk_by(|a, b| a.series_and_size().0 == b.series_and_size().0);
    let series = series.filter(|series| series.chunk_by(|a, b| a.bytes == b.bytes).count() >= 4);
    let mut pictures = Vec::new();
    for transport in ["shm", "tcp"] {
        let panels = Vec::from_iter(series.clone().filter(|it| it[0].row.starts_with(transport)));
        if !panels.is_empty() {
            pictures.push((format!("{transport}.svg"), picture(&panels)?));
        }
    }
    Ok(pictures)
}

/// A legend, and below it the panels in two columns.
fn picture(panels: &[&[&Comparison]]) -> Result<String> {
    let (mut svg, lines) = (String::new(), panels.len().div_ceil(2));
    {
        let size = (2 * PANEL_WIDTH, LEGEND_HEIGHT + lines as u32 * PANEL_HEIGHT);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, rest) = page.split_vertically(LEGEND_HEIGHT);
        legend(&top)?;
        for (area, series) in rest.split_evenly((lines, 2)).iter().zip(panels) {
            panel(area, series)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn legend(area: &Area<'_>) -> Result<()> {
    for (x, (label, cores, colour)) in (50..).step_by(140).zip(CURVES) {
        area.draw(&PathElement::new([(x, 18), (x + 28, 18)], colour.stroke_width(2)))?;
        area.draw(&Text::new(format!("{label}, {}", cores.name()), (x + 36, 13), FONT))?;
    }
    Ok(area.draw(&Text::new("ratio to UCX, by size in bytes", (670, 13), FONT))?)
}

/// Both axes are logarithms to base 2. A curve joins the medians, in a band between the quartiles.
fn panel(area: &Area<'_>, series: &[&Comparison]) -> Result<()> {
    let x = |it: &Comparison| it.bytes.ilog2();
    let (first, last) = (x(series[0]), x(series[series.len() - 1]));
    let ys = || series.iter().flat_map(|it| &it.peer).flat_map(|it| it.ratios.map(f64::log2));
    let (low, high) = (ys().fold(-1.0, f64::min).floor(), ys().fold(1.0, f64::max).ceil());
    let mut chart = ChartBuilder::on(area)
        .caption(series[0].series_and_size().0, FONT)
        .margin(10)
        .margin_right(24)
        .x_label_area_size(22)
        .y_label_area_size(46)
        .build_cartesian_2d(first..last, low..high)?;
    (chart.configure_mesh())
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(FONT)
        .x_label_formatter(&|power| size_name(1 << power))
        .y_labels((high - low) as usize + 1)
        .y_label_formatter(&|power| power.exp2().to_string())
        .draw()?;
    chart.draw_series(LineSeries::new([(first, 0.0), (last, 0.0)], BLACK))?;
    for (label, cores, colour) in CURVES {
        let results = series.iter().filter(|it| it.label == label && it.cores == Some(cores));
        let [lower, medians, upper] = [0, 1, 2].map(|quartile| {
            (results.clone())
                .filter_map(move |it| Some((x(it), it.peer.as_ref()?.ratios[quartile].log2())))
        });
        let band = Vec::from_iter(lower.chain(upper.rev()));
        chart.draw_series([Polygon::new(band, colour.mix(0.15))])?;
        chart
            .draw_series(LineSeries::new(medians, colour.filled().stroke_width(2)).point_size(2))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::comparison::tests::example;
    use super::*;

    #[test]
    fn the_axes_reach_the_extremes_and_each_result_has_a_point() {
        let results = [(16, 0.25), (64, 1.0), (256, 1.5), (1024, 8.0)];
        let results = results.map(|(bytes, ratio)| example(bytes, ratio));
        let [(name, svg)] = &all(&results).unwrap()[..] else { panic!("not one picture") };
        assert_eq!((name.as_str(), svg.matches("<circle").count()), ("shm.svg", 4));
        for label in ["shm/a", "16", "1K", "0.25", "8"] {
            assert!(svg.lines().any(|line| line == label), "no {label} in {svg}");
        }
        assert!(all(&results[..3]).unwrap().is_empty());
    }
}
