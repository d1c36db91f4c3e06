//! The flags that `select = "functions"` adds to a project: a section for each function and variable, and a map of each link.

use std::sync::LazyLock;

use forge_cache::Key;
use forge_engine::ViewPath;
use regex::bytes::Regex;

use super::compiles::rule_of;
use super::import::in_build_folder;
use super::links::is_a_link;
use super::manifest::Manifest;

/// Other compilers are left alone. Each of their objects then counts as one function.
const COMPILERS: [&str; 3] = ["C_COMPILER", "CXX_COMPILER", "HIP_COMPILER"];
/// With these, a symbol may stand for other code than the objects say.
const REBINDS: &str = r#"(?-u)-icf|[-,]wrap\b|defsym|[ ,"']-T|--script\b|[ ,"']@"#;

/// Where the link of `module` writes its map. The folder is CMake's own, so no install and no test takes the file along.
pub(crate) fn map_of(module: &ViewPath) -> ViewPath {
    ViewPath::build().join(format!("CMakeFiles/{:.16}.map", Key::of(module).to_string()))
}

/// The flags go into the parsed file, so that configure is the same without them.
pub(super) fn add_flags(manifest: &mut Manifest) {
    static MAY_REBIND: LazyLock<Regex> = LazyLock::new(|| Regex::new(REBINDS).expect("the pattern is valid"));
    for index in 0..manifest.edges.len() {
        let edge = &manifest.edges[index];
        let rule = rule_of(manifest, edge);
        let own = |name: &str| edge.own_variable(name.as_bytes()).map_or(&[][..], |value| value);
        let may_rebind = |name: &str| MAY_REBIND.is_match(&[b" ", own(name)].concat());
        let output = edge.all_outputs().next().map(|output| in_build_folder(output));
        if COMPILERS.iter().any(|compiler| rule == compiler.as_bytes()) {
            let flags = [own("FLAGS"), b" -ffunction-sections -fdata-sections"].concat();
            manifest.edges.add_variable(index, "FLAGS".into(), flags.into());
        } else if let Some(output) = output.filter(|_| is_a_link(rule))
            && !["FLAGS", "LINK_FLAGS", "LINK_LIBRARIES"].into_iter().any(may_rebind)
        {
            // It comes first, so that a `-Map` of the project's own wins.
            let flags = [format!("-Wl,-Map={} ", map_of(&output)).as_bytes(), own("LINK_FLAGS")].concat();
            manifest.edges.add_variable(index, "LINK_FLAGS".into(), flags.into());
        }
    }
}
