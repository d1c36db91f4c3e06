//! `forge query` and `forge graph`.

use crate::workspace::Workspace;

fn project() -> Workspace {
    let top = "genrule(name = 'top', srcs = ['//lib:base'], outs = ['t'], cmd = 'false', tags = ['slow'])\n\
        genrule(name = 'apart', outs = ['a'], cmd = 'false', tags = ['manual'])";
    Workspace::new(&[
        ("BUILD.forge", top),
        ("lib/BUILD.forge", "filegroup(name = 'base', srcs = ['in'])"),
        ("lib/in", ""),
    ])
}

#[test]
fn targets_are_listed_by_kind_tag_and_dependency() {
    let workspace = project();
    workspace.forge("query").prints("//:apart\n//:top\n//lib:base\n");
    workspace.forge("query --kind filegroup").prints("//lib:base\n");
    workspace.forge("query --tags slow").prints("//:top\n");
    workspace.forge("query --deps :top").prints("//:top\n//lib:base\n");
    workspace.forge("query --rdeps //lib:base").prints("//:top\n//lib:base\n");
    let listed: serde_json::Value = serde_json::from_str(&workspace.forge("query --json :top").stdout).unwrap();
    assert_eq!(listed["targets"][0]["deps"], serde_json::json!(["//lib:base"]));
    workspace.forge("query :tpo").exits(2).says("top");
}

#[test]
fn the_graph_has_an_edge_for_each_dependency() {
    let workspace = project();
    workspace.forge("graph :top").exits(0).shows("n0 [label=\"//:top\\ngenrule\"]").shows("n0 -> n1;");
    workspace.forge("graph :top --format mermaid").exits(0).shows("n1[\"//lib:base<br>filegroup\"]").shows("n0 --> n1");
}
