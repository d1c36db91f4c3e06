//! An edit to one HIP source reruns the cases that launch from it. Clang compiles real device code, and a stand-in for the
//! runtime notes which fat binary each launch would use.

use super::fallbacks::small_project;
use super::groups_run;

const HEADER: &str = r#"#include <stddef.h>
struct dim3 { unsigned x, y, z; constexpr dim3(unsigned x = 1) : x(x), y(1), z(1) {} };
extern "C" int __hipPushCallConfiguration(dim3, dim3, size_t = 0, void * = 0);
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, size_t, void *);
"#;
const RUNTIME: &str = r#"#include "runtime.h"
#include <map>
#include <string.h>
static std::map<const void *, void **> &kernels() { static std::map<const void *, void **> all; return all; }
extern "C" {
void **__hipRegisterFatBinary(void **wrapper) { return wrapper; }
void __hipUnregisterFatBinary(void **) {}
void __hipRegisterFunction(void **wrapper, const void *handle, ...) { kernels()[handle] = wrapper; }
int __hipPushCallConfiguration(dim3, dim3, size_t, void *) { return 0; }
int __hipPopCallConfiguration(dim3 *, dim3 *, size_t *, void **) { return 0; }
int hipLaunchKernel(const void *handle, dim3, dim3, void **arguments, size_t, void *) {
    **(int **)arguments[0] = memcmp(kernels().at(handle)[1], "__CLANG_OFFLOAD_BUNDLE__", 24) == 0;
    return 0;
}
}
"#;
const LISTS: &str = r#"add_library(runtime SHARED IMPORTED)
set_target_properties(runtime PROPERTIES IMPORTED_LOCATION ${CMAKE_SOURCE_DIR}/libruntime.so)
target_sources(parts PRIVATE add.cpp scale.cpp)
set_source_files_properties(add.cpp scale.cpp PROPERTIES
    COMPILE_FLAGS "-x hip -nogpulib -nogpuinc --offload-arch=gfx90a -fhip-new-launch-api -O2")
target_link_libraries(parts runtime)"#;

#[test]
fn an_edit_to_a_kernel_reruns_the_cases_that_launch_from_its_file() {
    let cases =
        "int add(), scale();\nTEST(Add, Runs) { EXPECT_EQ(add(), 1); }\nTEST(Scale, Runs) { EXPECT_EQ(scale(), 1); }";
    let workspace = small_project(LISTS, cases);
    workspace.replace("CMakeLists.txt", "project(", "set(CMAKE_CXX_COMPILER clang++)\nproject(");
    workspace.write("runtime.h", HEADER);
    workspace.write("runtime.cpp", RUNTIME);
    workspace.shell("c++ -shared -fPIC -Wl,-soname,libruntime.so runtime.cpp -o libruntime.so");
    for name in ["add", "scale"] {
        let text = format!(
            "#include \"runtime.h\"
            __attribute__((global)) void {name}_kernel(int *value) {{ *value += 1000; }}
            int {name}() {{ int launched = 0; {name}_kernel<<<1, 1>>>(&launched); return launched; }}"
        );
        workspace.write(&format!("{name}.cpp"), &text);
    }
    workspace.forge("test :t").exits(0).cases([3, 0, 0, 0]);
    workspace.replace("scale.cpp", "1000", "2000");
    assert_eq!(groups_run(workspace.forge("test :t").exits(0)), ["Scale.Runs"].into());
    workspace.forge("explain :t").shows("the initialiser in scale.cpp.o changed");
}
