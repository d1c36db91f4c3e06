//! `forge coverage`, which writes a tracefile as geninfo(1) describes it.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use forge_engine::{Event, OUTPUT_FOLDER, Problem, RealPath, ViewPath};
use forge_rules::{Coverage, FileCoverage};

use crate::arguments::Selected;
use crate::report::Report;
use crate::report::files::{self, Format};
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn coverage(output: Option<&Path>, selected: &Selected, settings: &Settings) -> u8 {
    let Selected { patterns, options } = selected;
    let path = output.map_or_else(|| settings.outputs.as_path().join("coverage.info"), PathBuf::from);
    let mut report = Report::of_build(&settings.root, options);
    let outcome = files::remove_earlier(&path, Format::Coverage)
        .and_then(|()| Session::new(Goal::Coverage, patterns, options, settings)?.run(&mut report))
        .and_then(|product| write(&path, product.coverage, settings, &mut report));
    report.close(Some(&options.reports), outcome)
}

fn write(path: &Path, coverage: Coverage, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    let (mut out, mut hit, mut found) = (Vec::new(), 0, 0);
    for (file, mut counts) in coverage {
        let Some(file) = in_checkout(&file, &settings.root) else { continue };
        let excluded = excluded_lines(&std::fs::read(file.as_path()).unwrap_or_default());
        counts.lines.retain(|line, _| !excluded.contains(line));
        counts.functions.retain(|_, (line, _)| !excluded.contains(line));
        if !counts.lines.is_empty() {
            hit += write_record(&mut out, &file, &counts)?;
            found += counts.lines.len();
        }
    }
    files::write(path, Format::Coverage, &out, Some(&settings.outputs))?;
    report.take(match found {
        0 => Event::Warning("no test that passed has run C or C++ code of a `cmake_project`".into()),
        _ => Event::Note(format!("{hit} of {found} lines ran ({:.1}%)", 100.0 * hit as f64 / found as f64)),
    });
    writeln!(io::stdout(), "{}", path.display()).ok();
    Ok(())
}

/// A fetched source is where building its target puts it. What a build generates or installs is nowhere.
fn in_checkout(file: &ViewPath, root: &RealPath) -> Option<RealPath> {
    let fetched = || Some(root.join(OUTPUT_FOLDER).join(file.under("/forge/out")?));
    file.clone().without_checkout_name().under(ViewPath::sources()).map(|relative| root.join(relative)).or_else(fetched)
}

/// By lcov's own markers.
fn excluded_lines(source: &[u8]) -> BTreeSet<u32> {
    let (mut excluded, mut is_inside) = (BTreeSet::new(), false);
    for (number, line) in (1..).zip(source.lines()) {
        is_inside = !line.contains_str("LCOV_EXCL_STOP") && (is_inside || line.contains_str("LCOV_EXCL_START"));
        excluded.extend((is_inside || line.contains_str("LCOV_EXCL_LINE")).then_some(number));
    }
    excluded
}

/// Gives the number of lines that ran.
fn write_record(out: &mut impl Write, file: &RealPath, counts: &FileCoverage) -> io::Result<usize> {
    let FileCoverage { lines, functions } = counts;
    out.write_all(&[b"TN:\nSF:", file.as_bytes(), b"\n"].concat())?;
    functions.iter().try_for_each(|(name, (line, _))| writeln!(out, "FN:{line},{name}"))?;
    functions.iter().try_for_each(|(name, (_, count))| writeln!(out, "FNDA:{count},{name}"))?;
    writeln!(out, "FNF:{}\nFNH:{}", functions.len(), functions.values().filter(|(_, count)| *count > 0).count())?;
    lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
    let hit = lines.values().filter(|count| **count > 0).count();
    writeln!(out, "LF:{}\nLH:{hit}\nend_of_record", lines.len()).map(|()| hit)
}
