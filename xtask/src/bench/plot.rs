//! The sweeps as SVG: a picture has one placement, and a panel for each series.

use std::collections::BTreeMap;

use super::row::{LIBUCP, OURS, Role, size_name};
use super::rows::SWEEP;
use super::standing::Standing;

const PANEL: [f64; 2] = [440.0, 280.0];
/// Around a panel's axes: left, top, right and bottom.
const MARGINS: [f64; 4] = [68.0, 36.0, 24.0, 36.0];
const LEGEND_HEIGHT: f64 = 36.0;

/// Each curve's name, colour and dashes. The colours differ with any kind of colour vision.
const CURVES: [(&str, &str, &str); 4] = [
    ("rucx, Rust", "#0072b2", "none"),
    ("rucx, libucp", "#56b4e9", "none"),
    ("UCX at its best", "#d55e00", "none"),
    ("no library", "#777777", "5 4"),
];

/// A series, its title, and the largest size that is drawn.
pub(super) type Choice = (String, String, usize);

struct Panel {
    title: String,
    is_logarithmic: bool,
    /// In the order of [`CURVES`]: the figure at each size.
    curves: [Vec<(usize, f64)>; 4],
}

/// A file name and a picture for each group of sweeps, at each placement with two points to join.
pub(super) fn all(standings: &[Standing<'_>]) -> Vec<(String, String)> {
    let mut groups: BTreeMap<&str, Vec<Choice>> = BTreeMap::new();
    for series in standings.iter().map(|it| it.row.series()) {
        let Some((group, test)) = series.strip_prefix(SWEEP).and_then(|it| it.rsplit_once('/'))
        else {
            continue;
        };
        let choices = groups.entry(group).or_default();
        if choices.iter().all(|choice| choice.0 != series) {
            choices.push((
                series.into(),
                format!("{test}, {}", group.replace('/', ", ")),
                usize::MAX,
            ));
        }
    }
    let pictures = groups.iter().flat_map(|(group, choices)| {
        ["near", "far"].map(|cores| {
            let name = format!("{}-{cores}.svg", group.replace('/', "-"));
            Some((name, picture(standings, choices, cores)?))
        })
    });
    pictures.flatten().collect()
}

/// Two panels to a line. A choice that has no two points at this placement is left out.
pub(super) fn picture(
    standings: &[Standing<'_>],
    choices: &[Choice],
    cores: &str,
) -> Option<String> {
    let panels: Vec<_> = choices.iter().filter_map(|it| panel(standings, it, cores)).collect();
    let (width, lines) = (2.0 * PANEL[0], panels.len().div_ceil(2));
    let height = LEGEND_HEIGHT + lines as f64 * PANEL[1];
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}""#)
            + r#" font-family="sans-serif" font-size="13">"#,
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        text([width - MARGINS[2], 26.0], "end", &format!("by size in bytes, cores {cores}")),
    ];
    for (index, (name, ..)) in CURVES.iter().enumerate() {
        let x = MARGINS[0] + [0.0, 130.0, 270.0, 440.0][index];
        parts.push(curve(index, &[[x, 21.0], [x + 28.0, 21.0]]));
        parts.push(text([x + 36.0, 26.0], "start", name));
    }
    for (index, panel) in panels.iter().enumerate() {
        let (column, line) = ((index % 2) as f64, (index / 2) as f64);
        parts.extend(panel.draw([column * PANEL[0], LEGEND_HEIGHT + line * PANEL[1]]));
    }
    (lines > 0).then(|| parts.join("\n") + "\n</svg>\n")
}

fn panel(standings: &[Standing<'_>], (series, title, most): &Choice, cores: &str) -> Option<Panel> {
    let is_drawn = |it: &&Standing<'_>| {
        it.row.series() == series && it.cores() == cores && it.row.bytes <= Some(*most)
    };
    let points: Vec<_> = standings.iter().filter(is_drawn).collect();
    let curves = std::array::from_fn(|curve| {
        let point = |it: &&Standing<'_>| {
            let best = |role| it.best(role).map(|(_, figure)| figure);
            let figures =
                [it.at.median(OURS), it.at.median(LIBUCP), best(Role::Peer), best(Role::Limit)];
            it.row.bytes.zip(figures[curve])
        };
        points.iter().filter_map(point).collect()
    });
    let unit = points.get(1)?.row.unit;
    let better = if unit.higher_is_better { "higher" } else { "lower" };
    let title = format!("{title}: {}, {better} is better", unit.symbol);
    Some(Panel { title, is_logarithmic: !unit.higher_is_better, curves })
}

impl Panel {
    fn draw(&self, [x, y]: [f64; 2]) -> Vec<String> {
        let [left, top] = [x + MARGINS[0], y + MARGINS[1]];
        let [right, bottom] = [x + PANEL[0] - MARGINS[2], y + PANEL[1] - MARGINS[3]];
        let points = || self.curves.iter().flatten();
        let powers = || points().map(|point| point.0.ilog2());
        let (first, last) = (powers().min().unwrap_or(0), powers().max().unwrap_or(1));
        let marks = marks(&Vec::from_iter(points().map(|point| point.1)), self.is_logarithmic);
        let level = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let (low, high) = (level(marks[0]), level(marks[marks.len() - 1]));
        let place = |bytes: usize, value: f64| {
            let across = ((bytes as f64).log2() - f64::from(first)) / f64::from(last - first);
            [
                left + across * (right - left),
                bottom - (level(value) - low) / (high - low) * (bottom - top),
            ]
        };
        let grid = |path: String| format!(r##"<path d="{path}" fill="none" stroke="#e2e2e2"/>"##);

        let mut parts = vec![text([left, top - 10.0], "start", &self.title)];
        let step = if last - first > 16 { 4 } else { 2 };
        let labelled = (first + 2..=last).filter(|power| (last - power) % step == 0);
        for bytes in [first].into_iter().chain(labelled).map(|power| 1 << power) {
            let [x, _] = place(bytes, marks[0]);
            parts.push(grid(format!("M{x:.0} {top}V{bottom}")));
            parts.push(text([x, bottom + 18.0], "middle", &size_name(bytes)));
        }
        for &mark in &marks {
            let [_, y] = place(1, mark);
            parts.push(grid(format!("M{left} {y:.0}H{right}")));
            parts.push(text([left - 6.0, y + 4.0], "end", &format!("{}", mark as f32)));
        }
        // rucx's is drawn last, over the others.
        for (index, points) in self.curves.iter().enumerate().rev() {
            let (points, colour) =
                (Vec::from_iter(points.iter().map(|it| place(it.0, it.1))), CURVES[index].1);
            parts.push(curve(index, &points));
            let dot = |[x, y]: [f64; 2]| {
                format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.4" fill="{colour}"/>"#)
            };
            parts.push(points.into_iter().map(dot).collect());
        }
        parts
    }
}

/// Round values for the vertical axis, the first and last of which enclose `values`.
fn marks(values: &[f64], is_logarithmic: bool) -> Vec<f64> {
    let least = values.iter().copied().fold(f64::INFINITY, f64::min);
    let most = values.iter().copied().fold(0.0, f64::max);
    let round = |digits: &'static [f64]| {
        (-6..12).flat_map(move |power| digits.iter().map(move |it| it * 10_f64.powi(power)))
    };
    if !is_logarithmic {
        let step = round(&[1.0, 2.0, 5.0]).find(|step| 6.0 * step >= most).unwrap_or(most);
        return (0..=(most / step).ceil() as u32).map(|it| f64::from(it) * step).collect();
    }
    let all: Vec<_> = round(if most > 300.0 * least { &[1.0] } else { &[1.0, 2.0, 5.0] }).collect();
    let first = all.partition_point(|&it| it <= least).saturating_sub(1);
    all[first..=all.partition_point(|&it| it < most).clamp(first + 1, all.len() - 1)].to_vec()
}

fn curve(index: usize, points: &[[f64; 2]]) -> String {
    let (_, colour, dashes) = CURVES[index];
    let points: Vec<_> = points.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
    format!(r#"<polyline points="{}" fill="none" stroke="{colour}""#, points.join(" "))
        + &format!(r#" stroke-width="2.2" stroke-linejoin="round" stroke-dasharray="{dashes}"/>"#)
}

fn text([x, y]: [f64; 2], anchor: &str, text: &str) -> String {
    format!(r##"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="#222">{text}</text>"##)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extremes_land_in_the_corners() {
        for (is_logarithmic, low) in [(true, 0.1), (false, 0.0)] {
            let curves = [vec![(8, low), (1024, 10.0)], vec![], vec![], vec![]];
            let parts = Panel { title: String::new(), is_logarithmic, curves }.draw([0.0; 2]);
            assert!(parts.concat().contains(r#"points="68.0,244.0 416.0,36.0""#), "{parts:?}");
        }
    }
}
