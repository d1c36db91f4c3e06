//! The `forge` program, driven as a user would, with the real CMake, compilers and GoogleTest.

mod build_files;
mod cache;
mod cmake;
mod command_line;
mod debian;
mod edits;
mod furnishings;
mod gpus;
mod gtest;
mod hermetic;
mod http;
mod mistakes;
mod oci;
mod outputs;
mod processes;
mod pypi;
mod sources;
mod staleness;
mod tiny_root;
mod toolchains;
mod workspace;
