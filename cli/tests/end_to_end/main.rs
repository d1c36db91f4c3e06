//! The `forge` program, driven as a user would, with the real CMake, compilers and GoogleTest.

mod build_files;
mod cache;
mod cmake;
mod command_line;
mod edits;
mod gtest;
mod hermetic;
mod mistakes;
mod outputs;
mod processes;
mod pypi;
mod staleness;
mod workspace;
