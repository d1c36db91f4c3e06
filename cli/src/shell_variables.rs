//! The variables of a shell that change what CMake builds. `forge init` writes them into the BUILD file, and a build
//! takes them only from there.

use std::collections::BTreeMap;

use forge_cache::Store;
use forge_engine::{Event, Problem};
use forge_rules::Plan;

use crate::paths_in_text::as_actions_see;
use crate::report::Report;
use crate::settings::Settings;

/// The names, in groups. Those of CMake are from its manual `cmake-env-variables`, without the ones that only choose a
/// generator, a number of jobs, or what is printed.
const NAMES: [&str; 7] = [
    // Compilers and their tools.
    "CC CXX FC CUDACXX CUDAHOSTCXX HIPCXX HIPHOSTCXX OBJC OBJCXX ISPC SWIFTC SYCLCXX RC ASM ASM_NASM ASM_ATT",
    // Their flags. CMake itself ignores CPPFLAGS, but the `configure` of an external project does not.
    "CFLAGS CXXFLAGS CPPFLAGS LDFLAGS FFLAGS CUDAFLAGS HIPFLAGS OBJCFLAGS OBJCXXFLAGS ISPCFLAGS SWIFTFLAGS SYCLFLAGS \
     RCFLAGS ASMFLAGS ASM_NASMFLAGS ASM_ATTFLAGS",
    // What GCC, Clang and the linkers read.
    "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX LD_RUN_PATH SOURCE_DATE_EPOCH \
     TZ",
    "CMAKE_PREFIX_PATH CMAKE_INCLUDE_PATH CMAKE_LIBRARY_PATH CMAKE_PROGRAM_PATH CMAKE_BUILD_TYPE CMAKE_TOOLCHAIN_FILE \
     CMAKE_INSTALL_PREFIX CMAKE_INSTALL_MODE CMAKE_EXPORT_COMPILE_COMMANDS CMAKE_COLOR_DIAGNOSTICS \
     CMAKE_CROSSCOMPILING_EMULATOR CMAKE_TEST_LAUNCHER CMAKE_POLICY_VERSION_MINIMUM CMAKE_MAXIMUM_RECURSION_DEPTH \
     CMAKE_DISABLE_PRECOMPILE_HEADERS CMAKE_INTERMEDIATE_DIR_STRATEGY CMAKE_AUTOGEN_INTERMEDIATE_DIR_STRATEGY",
    "PKG_CONFIG PKG_CONFIG_PATH PKG_CONFIG_LIBDIR PKG_CONFIG_SYSROOT_DIR",
    // ROCm.
    "ROCM_PATH ROCM_HOME ROCM_ROOT HIP_PATH HIP_PLATFORM HIP_COMPILER HIP_RUNTIME HIP_CLANG_PATH HIP_DEVICE_LIB_PATH \
     HIPCC_COMPILE_FLAGS_APPEND HIPCC_LINK_FLAGS_APPEND HCC_AMDGPU_TARGET AMDGPU_TARGETS GPU_TARGETS PYTORCH_ROCM_ARCH \
     ROCM_TARGET_LST",
    // CUDA.
    "CUDAARCHS CUDA_PATH CUDA_HOME CUDA_BIN_PATH CUDA_INC_PATH CUDA_LIB_PATH CUDAToolkit_ROOT CUDA_TOOLKIT_ROOT \
     NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN TORCH_CUDA_ARCH_LIST",
];

/// CMake has one of each for every language, as in `CMAKE_CXX_COMPILER_LAUNCHER`.
const ENDINGS_AFTER_A_LANGUAGE: [&str; 4] = [
    "_COMPILER_LAUNCHER",
    "_LINKER_LAUNCHER",
    "_IMPLICIT_LINK_DIRECTORIES_EXCLUDE",
    "_IMPLICIT_LINK_LIBRARIES_EXCLUDE",
];

pub fn changes_a_build(name: &str) -> bool {
    if name.starts_with("CMAKE_") && ENDINGS_AFTER_A_LANGUAGE.iter().any(|ending| name.ends_with(ending)) {
        return true;
    }
    NAMES.iter().flat_map(|group| group.split(' ')).any(|known| known == name)
}

/// Those of the variables that this process has, and that are not empty.
pub fn of_this_shell() -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && !value.is_empty()
            && changes_a_build(name)
        {
            variables.insert(name.to_owned(), value.to_string_lossy().into_owned());
        }
    }
    variables
}

/// Names each variable that the shell has, and that a project of `plan` has with another value or not at all. It does
/// so once for each value, and shows none, since any may hold a secret.
pub fn note_the_ignored(plan: &Plan, store: &Store, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    let shell = of_this_shell();
    let names = Vec::from_iter(shell.keys().map(String::as_str));
    for project in &plan.projects {
        let Some(values) = project.variables(&plan.graph, &names) else { continue };
        for ((name, in_shell), in_project) in shell.iter().zip(values) {
            let in_shell = as_actions_see(in_shell, &settings.root);
            if in_project.as_ref() == Some(&in_shell) {
                continue;
            }
            store.remember(&("ignored variable", &settings.root, name, &in_shell, &in_project), || {
                let label = project.label();
                let how = if in_project.is_some() { "with another value" } else { "without it" };
                report.take(Event::Note(format!(
                    "your shell sets {name}, but {label} is built {how}: forge takes variables only from `env` in \
                     the BUILD file"
                )));
                // That there is an entry is all that counts.
                store.add_bytes(b"")
            })?;
        }
    }
    Ok(())
}
