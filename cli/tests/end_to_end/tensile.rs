//! `tensile_library`, on the example's stand-in for Tensile.

use crate::workspace::Workspace;

#[test]
fn an_unknown_version_is_one_action_for_each_architecture_and_reruns_for_its_own_logic() {
    let stand_in = include_str!("../../../examples/pipelines/tensile/stand_in/TensileCreateLibrary");
    for logic in ["'logic'", "glob(['logic/**'])"] {
        let rule = format!(
            "tensile_library(name = 't', tensile = 'Tensile', logic = {logic}, architectures = ['gfx90a:xnack+', 'gfx942'])"
        );
        let workspace = Workspace::new(&[
            ("BUILD.forge", &rule),
            ("Tensile/Tensile/bin/TensileCreateLibrary", stand_in),
            ("Tensile/Tensile/__init__.py", "__version__ = '9.0.0'"),
            ("logic/a/aldebaran_SB.yaml", "1"),
            ("logic/b/aquavanjaram942_SB.yaml", "2"),
        ]);
        let both = ["probe Tensile", "tensile gfx90a:xnack+", "tensile gfx942"];
        workspace.forge("build").exits(0).ran(&both).says("this is 9.0.0, so each architecture is one action");
        workspace.write("logic/b/aquavanjaram942_SB.yaml", "345");
        workspace.forge("build").exits(0).ran(&["tensile gfx942"]);
        assert!(workspace.read("forge-out/t/gfx942/library/TensileLibrary_lazy_gfx942.dat").contains("345"));
        assert_eq!(workspace.listing("forge-out/t/gfx90a-xnack+").len(), 2);

        workspace.replace("BUILD.forge", "name = 't'", "name = 't', split = False");
        assert!(!workspace.forge("build").exits(0).ran(&both[1..]).stderr.contains("note:"));
        workspace.write("logic/a/aldebaran_SB.yaml", "{");
        workspace.forge("build").exits(1).says("logic/a/aldebaran_SB.yaml");
    }
}
