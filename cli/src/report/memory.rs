//! `--memory-svg`: the memory of the hungriest actions that ran, each from its own start.

use std::fmt::Write;

use forge_engine::{Info, MemoryUse};
use indicatif::HumanBytes;
use quick_xml::escape::escape;

/// Okabe and Ito's, which people with any colour blindness tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const WIDTH: f64 = 900.0;
const PLOT: [f64; 4] = [90.0, 50.0, WIDTH - 30.0, 380.0];
const LEGEND_LINE: f64 = 22.0;

/// A round step that divides `most` into at most six.
fn step_for(most: f64) -> f64 {
    let power = 10f64.powf((most / 6.0).log10().floor());
    [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|step| most / step <= 6.0).unwrap_or(10.0 * power)
}

pub(super) fn to_svg<'a>(actions: impl Iterator<Item = (&'a Info, &'a MemoryUse)>) -> Result<String, std::fmt::Error> {
    let mut actions = Vec::from_iter(actions.filter(|(_, memory)| !memory.samples.is_empty()));
    actions.sort_by_key(|(_, memory)| std::cmp::Reverse(memory.peak));
    actions.truncate(COLOURS.len());
    let samples = || actions.iter().flat_map(|(_, memory)| &memory.samples);
    let (longest, most) =
        (samples().map(|it| it.0).fold(0.1, f64::max), samples().map(|it| it.1).max().unwrap_or(0).max(1 << 20));
    let (unit, unit_name) = if most >= 4 << 30 { ((1u64 << 30) as f64, "GiB") } else { ((1 << 20) as f64, "MiB") };
    let (time_step, size_step, [left, top, right, bottom]) = (step_for(longest), step_for(most as f64 / unit), PLOT);
    let highest = (most as f64 / unit / size_step).ceil() * size_step;
    let (x, y) = (
        |seconds: f64| left + seconds / longest * (right - left),
        |size: f64| bottom - size / highest * (bottom - top),
    );
    let (mut svg, height) = (String::new(), bottom + 55.0 + LEGEND_LINE * actions.len() as f64);
    let round = |number: f64| (number * 1000.0).round() / 1000.0;

    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
    )?;
    let title = if actions.is_empty() { "No action ran, so there is no memory to show" } else { "Memory over time" };
    writeln!(
        svg,
        r#"<rect width="100%" height="100%" fill="white"/><text x="{left}" y="30" font-size="17">{title}</text>"#
    )?;
    for size in (0..=(highest / size_step).round() as u32).map(|count| f64::from(count) * size_step) {
        writeln!(svg, r##"<path d="M{left} {0:.1}H{right}" stroke="#ddd"/>"##, y(size))?;
        writeln!(
            svg,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{} {unit_name}</text>"#,
            left - 8.0,
            y(size) + 4.0,
            round(size)
        )?;
    }
    for seconds in (0..=(longest / time_step) as u32).map(|count| f64::from(count) * time_step) {
        writeln!(
            svg,
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{} s</text>"#,
            x(seconds),
            bottom + 20.0,
            round(seconds)
        )?;
    }
    for (index, ((info, memory), colour)) in actions.iter().zip(COLOURS).enumerate() {
        let points =
            memory.samples.iter().map(|(seconds, bytes)| format!("{:.1},{:.1} ", x(*seconds), y(*bytes as f64 / unit)));
        writeln!(
            svg,
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
            String::from_iter(points)
        )?;
        let (line, name) = (bottom + 55.0 + LEGEND_LINE * index as f64, format!("{:.100}", info.to_string()));
        writeln!(svg, r#"<path d="M{left} {}h24" stroke="{colour}" stroke-width="3"/>"#, line - 4.0)?;
        let name = escape(name.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " "));
        writeln!(svg, r#"<text x="{}" y="{line}">{name}: {} at most</text>"#, left + 32.0, HumanBytes(memory.peak))?;
    }
    Ok(svg + "</svg>\n")
}
