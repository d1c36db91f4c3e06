//! What the names of symbols mean: those of GoogleTest, of the GPU runtimes, of the sanitizers and of the C and C++ libraries.

use bstr::ByteSlice;

/// Functions and variables of the C and C++ libraries through which one initialiser cannot affect a case, but by the memory that it
/// passes to them. Those that print are here since GoogleTest's own templates print before they abort.
const PURE: &[&str] = &[
    "_GLOBAL_OFFSET_TABLE_",
    "_Unwind_Resume",
    "_ZNSt6thread20hardware_concurrencyEv",
    "__assert_fail",
    "__dso_handle",
    "__dynamic_cast",
    "__errno_location",
    "__fprintf_chk",
    "__gxx_personality_v0",
    "__libc_single_threaded",
    "__pthread_key_create",
    "__snprintf_chk",
    "__stack_chk_fail",
    "__tls_get_addr",
    "__vsnprintf_chk",
    "abort",
    "aligned_alloc",
    "atexit",
    "bcmp",
    "calloc",
    "ceil",
    "ceilf",
    "exp",
    "fflush",
    "floor",
    "floorf",
    "fprintf",
    "free",
    "fwrite",
    "getpagesize",
    "isalnum",
    "isalpha",
    "isdigit",
    "isspace",
    "isxdigit",
    "log",
    "malloc",
    "posix_memalign",
    "pow",
    "pthread_equal",
    "pthread_getspecific",
    "pthread_key_create",
    "pthread_key_delete",
    "pthread_mutex_destroy",
    "pthread_mutex_init",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "pthread_self",
    "pthread_setspecific",
    "realloc",
    "snprintf",
    "sprintf",
    "sqrt",
    "sqrtf",
    "stderr",
    "sysconf",
    "tolower",
    "toupper",
    "vsnprintf",
];

/// The same for memory and strings. Each may have `__` before it and `_chk` after it.
const PURE_ON_STRINGS: &str = "memchr memcmp memcpy memmove memrchr memset stpcpy strcasecmp strcat strchr strcmp strcpy strcspn \
    strdup strlen strncasecmp strncat strncmp strncpy strnlen strpbrk strrchr strspn strstr strtod strtof strtol strtoll strtoul \
    strtoull wcscmp wcslen wmemchr wmemcmp wmemcpy wmemmove wmemset";

/// The starts of more such names: allocation, the C++ runtime, the sanitizers' checks, and the registration of kernels.
const STARTS_OF_PURE: &[&str] = &[
    "__ctype_",
    "__cxa_",
    "_Zn",
    "_Zd",
    "_ZTI",
    "_ZTS",
    "__asan_",
    "__sanitizer_",
    "__tsan_",
    "__ubsan_",
    "__hipRegister",
    "__hipUnregister",
    "__cudaRegister",
    "__cudaUnregister",
];

/// Parts of the names in the libraries above that do change the process or the files.
const SIGNS_OF_AN_EFFECT: &[&str] = &[
    "5rdbufEP",
    "filebuf",
    "fstream",
    "filesystem",
    "6locale6global",
    "set_terminate",
    "set_new_handler",
    "set_default_resource",
    "sync_with_stdio",
    "6thread",
    "_ZSt3cin",
    "_ZSt4clog",
    "_ZSt4cout",
    "_ZSt4wcin",
    "_ZSt5wc",
    "_ZNSt3__13cinE",
    "_ZNSt3__14clogE",
    "_ZNSt3__14coutE",
    "_ZNSt3__14wcinE",
    "_ZNSt3__15wc",
];

/// Parts of the names by which an initialiser can change how GoogleTest runs every case.
const CHANGES_GOOGLETEST: &[&str] = &[
    "FLAGS_gtest_",
    "FLAGS_gmock_",
    "AddEnvironment",
    "TestEventListeners",
    "UnitTest9listeners",
    "RecordProperty",
    "AssertHelper",
    "ScopedTrace",
    "InitGoogle",
];

/// The symbols that only GoogleTest's and GoogleMock's own objects define.
const OF_THE_FRAMEWORK: &[&str] = &["_ZN7testing8UnitTest3RunEv", "_ZN7testing14InitGoogleMockEPiPPc"];

/// The linker defines these, and a program learns nothing of another function from them.
const HARMLESS_FROM_THE_LINKER: [&str; 4] =
    ["_GLOBAL_OFFSET_TABLE_", "_TLS_MODULE_BASE_", "__TMC_END__", "__dso_handle"];

/// The mangled name without what comes before its outermost namespace.
fn from_its_namespace(name: &[u8]) -> Option<&[u8]> {
    let mut rest = name.strip_prefix(b"_Z")?;
    for start in ["TV", "TT", "TI", "TS", "GV", "Z", "N", "K", "R", "O"] {
        rest = rest.strip_prefix(start.as_bytes()).unwrap_or(rest);
    }
    Some(rest)
}

pub(crate) fn is_of_the_standard_library(name: &[u8]) -> bool {
    let namespaces = ["S", "9__gnu_cxx", "10__cxxabiv1"];
    from_its_namespace(name).is_some_and(|rest| namespaces.iter().any(|namespace| rest.starts_with_str(namespace)))
}

pub(crate) fn is_of_googletest(name: &[u8]) -> bool {
    from_its_namespace(name).is_some_and(|rest| rest.starts_with(b"7testing"))
}

/// Whether an initialiser may use this symbol of a file that the recorder does not watch, and affect only those who share a
/// variable with it.
pub(crate) fn is_pure(name: &[u8]) -> bool {
    let unchecked = name.strip_prefix(b"__").and_then(|name| name.strip_suffix(b"_chk")).unwrap_or(name);
    // An exact name is pure even if it has one of the `SIGNS_OF_AN_EFFECT`.
    if PURE.iter().any(|pure| name == pure.as_bytes()) {
        return true;
    }
    let is_known = PURE_ON_STRINGS.split(' ').any(|pure| unchecked == pure.as_bytes())
        || STARTS_OF_PURE.iter().any(|start| name.starts_with_str(start))
        || is_of_the_standard_library(name)
        || is_of_googletest(name);
    is_known && !SIGNS_OF_AN_EFFECT.iter().any(|sign| name.contains_str(sign))
}

pub(crate) fn changes_googletest(name: &[u8]) -> bool {
    is_of_googletest(name) && CHANGES_GOOGLETEST.iter().any(|part| name.contains_str(part))
}

pub(crate) fn is_the_error_stream(name: &[u8]) -> bool {
    matches!(name, b"_ZSt4cerr" | b"_ZNSt3__14cerrE")
}

/// Whether it starts a message of GoogleTest's own, which is then written to `std::cerr`.
pub(crate) fn logs_for_googletest(name: &[u8]) -> bool {
    name.starts_with(b"_ZN7testing8internal8GTestLog")
}

/// Whether it tells a case which other cases there are.
pub(crate) fn reads_the_registry(name: &[u8]) -> bool {
    let parts = ["total_test_", "disabled_test_count", "12GetTestSuiteE", "11GetTestCaseE", "11GetTestInfoE"];
    name.starts_with(b"_ZNK7testing") && parts.iter().any(|part| name.contains_str(part))
}

pub(crate) fn marks_the_framework(name: &[u8]) -> bool {
    OF_THE_FRAMEWORK.iter().any(|mark| name == mark.as_bytes())
}

pub(crate) fn is_the_body_of_a_case(name: &[u8]) -> bool {
    name.contains_str("_Test") && name.ends_with(b"8TestBodyEv")
}

/// Whether it is the function that makes a case. The initialiser that registers the case refers to it.
pub(crate) fn creates_a_case(name: &[u8]) -> bool {
    name.ends_with(b"10CreateTestEv")
}

/// Whether the function that [makes a case](creates_a_case) has no value for a parameter. GoogleTest checks the fixture of
/// any other case when it registers that.
pub(crate) fn creates_a_plain_case(name: &[u8]) -> bool {
    creates_a_case(name) && !name.starts_with(b"_ZN7testing8internal24ParameterizedTestFactory")
}

/// Whether the case that the function `name` makes may be in the `suite`.
pub(crate) fn may_be_of_the_suite(name: &[u8], suite: &str) -> bool {
    // A typed suite is listed as `SUITE/TYPE` or as `PREFIX/SUITE/TYPE`.
    let suite = suite.rsplit('/').nth(1).unwrap_or(suite);
    // The class of a case is `SUITE_CASE_Test`, after its length, or is in the namespace `gtest_suite_SUITE_`.
    let starts_a_class = |at: usize| {
        let (before, rest) = name.split_at(at);
        rest.get(suite.len()) == Some(&b'_') && before.last().is_some_and(|it| it.is_ascii_digit() || *it == b'_')
    };
    // `RegisterTest` takes the suite's name as an argument, and a project's own macro may do so too.
    let is_from_a_macro = name.contains_str("_Test") || name.contains_str("gtest_suite_");
    name.find_iter(suite).any(starts_a_class) || name.starts_with(b"_ZZN7testing12RegisterTestI") || !is_from_a_macro
}

fn is_of_a_parameterised_suite(name: &[u8]) -> bool {
    name.starts_with(b"_ZN")
        && is_of_googletest(name)
        && name.contains_str("ParameterizedTest")
        && name.contains_str("InfoI")
}

/// Whether it is the function that registers the cases of one parameterised suite.
pub(crate) fn registers_cases(name: &[u8]) -> bool {
    name.ends_with(b"13RegisterTestsEv") && is_of_a_parameterised_suite(name)
}

/// Whether it is the variable whose address stands for a fixture's type.
pub(crate) fn identifies_a_fixture(name: &[u8]) -> bool {
    name.starts_with(b"_ZN7testing8internal12TypeIdHelperI")
}

/// Whether it gives a parameterised suite's name. Registering one suite calls this of each earlier one.
pub(crate) fn names_a_suite(name: &[u8]) -> bool {
    (name.contains_str("GetTestSuiteName") || name.contains_str("GetTestCaseName")) && is_of_a_parameterised_suite(name)
}

/// Whether it tells a GPU's runtime which address stands for a kernel or for a variable of the device.
pub(crate) fn registers_device_code(name: &[u8]) -> bool {
    name.starts_with(b"__hipRegister") || name.starts_with(b"__cudaRegister")
}

/// Whether it finds a symbol by its name, or a name by its address.
pub(crate) fn searches_the_exports(name: &[u8]) -> bool {
    matches!(name, b"dlsym" | b"dlvsym" | b"dladdr" | b"dladdr1" | b"backtrace_symbols" | b"backtrace_symbols_fd")
}

/// Whether the compiler has added it to tell a sanitizer of an object's variables. It refers to them all, and changes none.
pub(crate) fn is_a_sanitizers_own(name: &[u8]) -> bool {
    ["_sub_I_00099_", "_sub_D_00099_", "asan.module_", "tsan.module_"].iter().any(|start| name.starts_with_str(start))
}

pub(crate) fn is_harmless_from_the_linker(name: &[u8]) -> bool {
    HARMLESS_FROM_THE_LINKER.iter().any(|harmless| name == harmless.as_bytes())
}

/// The name as a person knows it.
pub(crate) fn demangled(name: &[u8]) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = cpp_demangle::Symbol::new(name).ok().filter(|_| name.starts_with(b"_Z"));
    let text = symbol.and_then(|symbol| symbol.demangle(&options).ok());
    format!("{:.200}", text.unwrap_or_else(|| name.to_str_lossy().into_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_pure_by_what_it_is_and_not_by_how_it_starts() {
        let string_of_a_stream = "_ZNKRSt7__cxx1119basic_ostringstreamIcSt11char_traitsIcESaIcEE3strEv";
        for name in ["strlen", "__memcpy_chk", "_Znwm", string_of_a_stream] {
            assert!(is_pure(name.as_bytes()), "{name}");
        }
        for name in [
            "strict_mode",
            "memory_pool",
            "strtok",
            "_ZSt5wcout",
            "_ZNSt3__14coutE",
            "_ZNSt6locale6globalERKS_",
            "_ZN5Solve3runEv",
        ] {
            assert!(!is_pure(name.as_bytes()), "{name}");
        }
    }
}
