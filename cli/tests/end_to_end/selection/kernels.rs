//! An edit to one HIP source reruns the cases that launch from it. hipcc compiles real device code, and a stand-in for the
//! runtime finds the fat binary of each launch.

use super::fallbacks::small_project;
use super::groups_run;
use crate::workspace::Workspace;

/// Like ROCm's own, it reads a fat binary from the file that holds it.
const RUNTIME: &str = r#"#include <fcntl.h>
#include <link.h>
#include <map>
#include <string.h>
#include <unistd.h>
struct dim3 { unsigned x, y, z; };
static std::map<const void *, char **> &kernels() { static std::map<const void *, char **> all; return all; }
extern "C" {
char **__hipRegisterFatBinary(char **wrapper) { return wrapper; }
void __hipUnregisterFatBinary(char **) {}
void __hipRegisterFunction(char **wrapper, const void *handle, ...) { kernels()[handle] = wrapper; }
int __hipPushCallConfiguration(dim3, dim3, size_t, void *) { return 0; }
int __hipPopCallConfiguration(dim3 *, dim3 *, size_t *, void **) { return 0; }
int hipLaunchKernel(const void *handle, dim3, dim3, void **arguments, size_t, void *) {
    char *fat_binary = kernels().at(handle)[1], start[25] = {};
    link_map *library = _r_debug.r_map;
    while (!strstr(library->l_name, "libparts")) library = library->l_next;
    pread(open(library->l_name, O_RDONLY), start, 24, fat_binary - (char *)library->l_addr);
    **(int **)arguments[0] = strcmp(start, "__CLANG_OFFLOAD_BUNDLE__") == 0;
    return 0;
}
}
"#;
const LISTS: &str = r#"add_library(runtime SHARED IMPORTED)
set_target_properties(runtime PROPERTIES IMPORTED_LOCATION ${CMAKE_SOURCE_DIR}/runtime/libamdhip64.so.0)
target_sources(parts PRIVATE add.cpp scale.cpp)
set_source_files_properties(tests.cpp parts.cpp PROPERTIES COMPILE_FLAGS "-x c++ -O0")
target_link_libraries(parts runtime)
target_link_options(tests PRIVATE -fno-gpu-rdc)"#;
const CASES: &str =
    "int add(), scale();\nTEST(Add, Runs) { EXPECT_EQ(add(), 1); }\nTEST(Scale, Runs) { EXPECT_EQ(scale(), 1); }";

/// It has passed once, and then the device code of `scale.cpp` has been edited.
fn edited_project(flags: &str) -> Workspace {
    let workspace = small_project(LISTS, CASES);
    // The `lld` on the PATH may be too old for the bitcode of hipcc's own Clang.
    let tools = workspace.shell("realpath $(hipcc --offload-arch=gfx90a -print-resource-dir)/../../../bin");
    let flags = format!("--offload-arch=gfx90a -B{} {flags}", tools.trim());
    let settings = format!("set(CMAKE_CXX_COMPILER hipcc)\nset(CMAKE_CXX_FLAGS \"{flags}\")");
    workspace.replace("CMakeLists.txt", "project(", &format!("{settings}\nproject("));
    workspace.write("runtime/runtime.cpp", RUNTIME);
    workspace.shell("cd runtime; c++ -shared -fPIC -Wl,-soname,libamdhip64.so.0 runtime.cpp -o libamdhip64.so.0");
    for name in ["add", "scale"] {
        let text = format!(
            "#include <hip/hip_runtime.h>
            __global__ void {name}_kernel(int *value) {{ *value += 1000; }}
            int {name}() {{ int launched = 0; {name}_kernel<<<1, 1>>>(&launched); return launched; }}"
        );
        workspace.write(&format!("{name}.cpp"), &text);
    }
    workspace.forge("test :t").exits(0).cases([3, 0, 0, 0]);
    workspace.replace("scale.cpp", "1000", "2000");
    workspace
}

#[test]
fn an_edit_to_a_kernel_reruns_the_cases_that_launch_from_its_file() {
    let workspace = edited_project("");
    assert_eq!(groups_run(workspace.forge("test :t").exits(0)), ["Scale.Runs"].into());
    workspace.forge("explain :t").shows("the initialiser in scale.cpp.o changed");
}

#[test]
fn relocatable_device_code_counts_whole() {
    let workspace = edited_project("-fgpu-rdc");
    let outcome = workspace.forge("test :t");
    assert_eq!(outcome.exits(0).says("counts as a whole file").summary["cases_executed"], 3);
}
