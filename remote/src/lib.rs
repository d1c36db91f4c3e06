//! Everything that moves build results between machines: remote caches, remote execution, the server and bundles.
//!
//! | Module      | Job                                                                              |
//! |-------------|----------------------------------------------------------------------------------|
//! | `client`    | Requests to one server, by the Remote Execution API or S3, with their retries    |
//! | `tier`      | A store's second tier: downloads on a miss, and uploads while the build goes on  |
//! | `execution` | Runs one command on a farm of the Remote Execution API                           |
//! | `wire`      | Digests and resource names as the Remote Execution API writes them               |
//! | `sink`      | Decompresses a blob as it arrives, and checks it against its digest              |
//! | [`server`]  | `forge cache serve`                                                              |
//! | [`bundle`]  | Results in one file, for sites with no server                                    |

pub mod bundle;
mod client;
mod execution;
pub mod server;
mod sink;
mod tier;
mod wire;

pub use client::{Address, Remote, RemoteOptions, Traffic};
pub use execution::{
    ExecuteRequest, ExecuteResponse, Farm, FarmError, FarmOptions, Folder, NewFolder, Progress, Properties, Source,
    Stage, escape_name, unescape_name,
};
pub use tier::Servers;
