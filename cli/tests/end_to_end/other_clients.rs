//! Jobs that have not moved to forge share its server.

use crate::servers::{CacheServer, PEERS};
use crate::workspace::Workspace;

const TOKEN: &str = "secret-of-the-old-jobs";

fn server() -> CacheServer {
    CacheServer::forge(
        "--tokens tokens.toml",
        &[("tokens.toml", &format!("[[token]]\nsecret = '{TOKEN}'\nwrite = ['trusted', 'pr-*']"))],
    )
}

fn with_peers(workspace: &Workspace, script: &str) -> String {
    workspace.shell(&format!("export PATH='{0}':$PATH JAVA_HOME='{0}/../lib/jvm'\n{script}", PEERS.display()))
}

#[test]
fn bazel_hits_over_grpc_and_http() {
    let rule = "def _impl(ctx):
    file, folder = ctx.actions.declare_file('file'), ctx.actions.declare_directory('folder')
    command = 'head -c 5000000 /dev/urandom > %s; echo %s > %s/inner' % (file.path, ctx.var['word'], folder.path)
    ctx.actions.run_shell(outputs = [file, folder], command = command)
    return [DefaultInfo(files = depset([file, folder]))]
noise = rule(_impl)";
    let build = "load(':noise.bzl', 'noise')\nnoise(name = 'noise')\nplatform(name = 'here')";
    let (server, workspace) = (server(), Workspace::new(&[("WORKSPACE", ""), ("noise.bzl", rule), ("BUILD", build)]));
    let (address, mut script) =
        (&server.address, "mv \"$PWD\" ../plain; cd ../plain; trap 'bazel shutdown' EXIT\n".to_owned());
    // conda-forge's build works only with the tools that it ships unpacked, in a folder that Bazel must be able to
    // write. Its own wrapper splits arguments at spaces.
    script += r#"mkdir -p ~/share/bazel; cp -a "$JAVA_HOME/../../share/bazel/install" ~/share/bazel; "#;
    script += r#"ln -s "$JAVA_HOME/.." ~/lib; "#;
    script += r#"bazel() { bazel-real --output_user_root="$HOME/share/bazel" --output_base="$HOME/base" "$@"; }; "#;
    let ways = [
        format!("grpc://{address}"),
        format!("grpc://{address} --remote_cache_compression --remote_instance_name=pr-1"),
        format!("http://{address}"),
    ];
    for (word, way) in ways.iter().enumerate().flat_map(|way| [way, way]) {
        script += &format!(
            "bazel build :noise --noenable_bzlmod --repository_disable_download --host_platform=:here --platforms=:here \\
               --spawn_strategy=local --define=word={word} --remote_header='authorization=Bearer {TOKEN}' --remote_cache={way} 2>&1
             sha256sum bazel-bin/file; cat bazel-bin/folder/inner
             bazel clean --noenable_bzlmod 2>/dev/null\n"
        );
    }
    let said = with_peers(&workspace, &script);
    assert_eq!((said.matches("1 remote cache hit").count(), said.matches("1 local").count()), (3, 3), "{said}");
    let sums = Vec::from_iter(said.lines().filter(|line| line.ends_with(" bazel-bin/file") && line.len() > 64));
    assert!(
        sums.len() == 6 && sums.chunks(2).all(|pair| pair[0] == pair[1]) && !said.contains("WARNING: Remote"),
        "{said}"
    );
}

#[test]
fn sccache_hits_over_webdav() {
    let (server, workspace) = (server(), Workspace::new(&[("a.c", "int a() { return 1; }")]));
    let script = format!(
        "export SCCACHE_WEBDAV_ENDPOINT=http://{}/ns/pr-1 SCCACHE_WEBDAV_TOKEN={TOKEN} SCCACHE_SERVER_UDS=$HOME/socket
        trap 'sccache --stop-server >/dev/null' EXIT
        sccache cc -c a.c -o a.o; mv a.o first.o
        until sccache --show-stats --stats-format json | grep -q '\"cache_writes\":1'; do sleep 0.1; [ $SECONDS -lt 60 ]; done
        sccache cc -c a.c -o a.o; cmp a.o first.o
        sccache --show-stats --stats-format json",
        server.address
    );
    let said: serde_json::Value = serde_json::from_str(&with_peers(&workspace, &script)).unwrap();
    assert_eq!(said["stats"]["cache_hits"]["counts"]["C/C++"], 1, "{said}");
    assert!(server.metric(&["http", "\"get\"", "\"ok\""]) >= 1);
}

#[test]
fn ccache_hits_in_each_layout() {
    let server = server();
    for layout in ["subdirs", "flat", "bazel"] {
        let workspace = Workspace::new(&[("a.c", &format!("int {layout}() {{ return 1; }}"))]);
        let script = format!(
            "export CCACHE_REMOTE_STORAGE='http://{}|layout={layout}|bearer-token={TOKEN}'
            CCACHE_DIR=../first ccache cc -c a.c -o first.o
            CCACHE_DIR=../second ccache cc -c a.c -o second.o
            cmp first.o second.o; CCACHE_DIR=../second ccache --print-stats",
            server.address
        );
        let said = with_peers(&workspace, &script);
        assert!(said.contains("remote_storage_hit\t1\n") && said.contains("remote_storage_error\t0\n"), "{said}");
    }
}
