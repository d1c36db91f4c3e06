//! Records and passes travel through a shared cache and a farm.

use super::fallbacks::small_project;
use super::groups_run;
use crate::gpus::{GFX90A, GFX942, add_amd_cards};
use crate::servers::CacheServer;
use crate::workspace::Workspace;

const OTHER_CASE: &str = "int unused();\nTEST(Other, Passes) { EXPECT_GT(unused(), 1); }";

#[test]
fn a_pull_request_runs_only_what_it_affects_against_what_main_has_passed() {
    let server = CacheServer::forge("", &[]);
    server.run(&small_project("", OTHER_CASE), "test :t --remote-upload").exits(0).warns_of_the_remote(0);
    let request = small_project("", OTHER_CASE);
    request.replace("parts.cpp", "return 2", "return 3");
    let outcome = server.run(&request, "test :t --cache-namespace pr-1");
    assert_eq!(groups_run(outcome.exits(0).warns_of_the_remote(0)), ["Other.Passes"].into());
    request.forge("explain :t --cache-namespace pr-1").shows("the function unused changed");
}

#[test]
fn a_pass_is_keyed_by_the_card_and_a_machine_without_one_names_the_affected_cases() {
    let server = CacheServer::forge("", &[]);
    let machine = |cards: &[u32]| {
        let opens_the_card = "TEST(Card, Opens) { EXPECT_TRUE(std::ifstream(\"/dev/kfd\")); }";
        let workspace = small_project("", &format!("{OTHER_CASE}\n{opens_the_card}"));
        workspace.replace("BUILD.forge", "binary = ':tests'", "binary = ':tests', gpu = ['gfx942', 'gfx90a']");
        add_amd_cards(&workspace, cards);
        workspace
    };
    server.run(&machine(&[GFX942]), "test :t --remote-upload").exits(0);
    assert_eq!(server.run(&machine(&[GFX90A]), "test :t").exits(0).summary["cases_executed"], 3);
    let laptop = machine(&[]);
    laptop.replace("parts.cpp", "return 2", "return 3");
    let verdicts = [("Card.Opens", "passed"), ("Other.Passes", "not_run"), ("Plain.Passes", "passed")];
    server.run(&laptop, "test :t").exits(5).judges(&verdicts);
}

#[test]
fn a_farm_records_functions_too() {
    let (farm, workspace) = (CacheServer::executor(), Workspace::kernels());
    workspace.replace("gpu/BUILD.forge", "\":gcc\", {})", "\":gcc\", {}, select = \"functions\")");
    let test = "test //gpu:gtest_cpu --locked";
    let outcome = farm.on_farm(&workspace, test);
    assert!(outcome.exits(0).kinds_run("remote").is_superset(&["record", "test"].into()));
    workspace.append("src/tensor.cpp", "int never_called() { return 1; }\n");
    let outcome = farm.on_farm(&workspace, test);
    assert!(outcome.exits(0).kinds_run("remote").contains("record"));
    assert_eq!(outcome.summary["cases_executed"], 0, "{}", outcome.stderr);
}
