//! Compiles the recorder, which forge carries in itself and preloads into tests.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=recorder");
    let library = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it")).join("recorder.so");
    if std::env::var("CARGO_CFG_TARGET_ARCH").as_deref() != Ok("x86_64") {
        return std::fs::write(library, "").expect("OUT_DIR can be written");
    }
    let mut compile = std::process::Command::new(cc::Build::new().get_compiler().path());
    compile.args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-s", "-fvisibility=hidden"]);
    // It runs before the C library is ready, and must load with any version of that.
    compile.args([
        "-ffreestanding",
        "-fno-stack-protector",
        "-U_FORTIFY_SOURCE",
        "-nostdlib",
        "-Wl,-z,initfirst,-z,now",
    ]);
    compile.args(["-Wl,--no-as-needed", "-l:libdl.so.2"]);
    compile.args(["recorder/arrays.c", "recorder/breakpoints.c", "recorder/interposed.c", "-o"]).arg(library);
    assert!(compile.status().expect("a C compiler is installed").success());
}
