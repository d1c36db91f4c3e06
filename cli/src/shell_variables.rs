//! The variables of a shell that change what CMake builds. `forge init` writes them into the BUILD file, and a build
//! takes them only from there.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forge_cache::Store;
use forge_engine::{Event, Problem, RealPath};
use forge_rules::Plan;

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
    "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX LD_RUN_PATH SOURCE_DATE_EPOCH",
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

/// `value` with `/forge/src` for the checkout's path, so that it holds in every checkout.
pub fn as_actions_see(value: &str, root: &RealPath) -> String {
    let mut value = replace_folder(value, &root.to_string(), "/forge/src");
    // A shell spells the working folder as it was entered, which may be through a link.
    let working_folder = PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
    for folder in working_folder.ancestors() {
        if folder.is_absolute() && folder.canonicalize().is_ok_and(|real| real == root.as_path()) {
            value = replace_folder(&value, &folder.to_string_lossy(), "/forge/src");
        }
    }
    value
}

/// Replaces the path `folder` in `text`, but not where it is a part of another name, as `/src/a` is of `/src/a-sdk`.
pub fn replace_folder(text: &str, folder: &str, replacement: &str) -> String {
    let is_in_a_name = |c: char| c.is_alphanumeric() || "-_.+~@".contains(c);
    let mut replaced = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(folder) {
        let end = start + folder.len();
        if starts_a_path(text, start) && !text[end..].starts_with(is_in_a_name) {
            replaced += &text[copied..start];
            replaced += replacement;
            copied = end;
        }
    }
    replaced + &text[copied..]
}

/// Whether the slash at `offset` starts an absolute path: it starts a word, or follows a flag such as `-I`.
pub fn starts_a_path(text: &str, offset: usize) -> bool {
    let is_a_separator = |c: char| c.is_whitespace() || "\"'=:;,([<>|&".contains(c);
    let before = text[..offset].rsplit(is_a_separator).next().unwrap_or_default();
    match before.strip_prefix('-') {
        Some(flag) => flag.chars().all(|c| c.is_ascii_alphabetic()),
        None => before.is_empty() || text[..offset].ends_with("file://"),
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_replaced_only_where_it_is_a_whole_path() {
        let replaced = replace_folder("-I/src/a/x /src/a:/src/a-sdk;/old/src/a --root=/src/a", "/src/a", "/new");
        assert_eq!(replaced, "-I/new/x /new:/src/a-sdk;/old/src/a --root=/new");
    }
}
