//! `debian_toolchain` and `debian_source`, against a signed repository on loopback.

use crate::http::Server;
use crate::tiny_root;
use crate::workspace::Workspace;

/// `package FOLDER NAME VERSION FIELDS` packs a folder, and `publish REPOSITORY KEY` indexes and signs what is packed.
const FUNCTIONS: &str = r#"
cd ..
package() {
  mkdir -p $2/DEBIAN www/$1/pool
  printf "Package: $2\nVersion: $3\nArchitecture: all\nMaintainer: n\nDescription: d\n${4:-}\n" > $2/DEBIAN/control
  dpkg-deb -Zgzip -z1 -b $2 www/$1/pool/$2_$3.deb > /dev/null
}
publish() (
  export GNUPGHOME=$PWD/$2.keys
  [ -d $GNUPGHOME ] || { mkdir -m700 $GNUPGHOME; gpg -q --batch --passphrase '' --quick-gen-key $2 ed25519; }
  gpg --armor --export > $2.asc
  cd www/$1; folder=main/binary-$(dpkg --print-architecture); mkdir -p dists/s/$folder dists/s/main/source
  dpkg-scanpackages -m pool 2> /dev/null | xz > dists/s/$folder/Packages.xz
  dpkg-scansources pool > dists/s/main/source/Sources
  cd dists/s
  { printf 'Codename: s\nComponents: main\nSHA256:\n'; find main -type f | xargs sha256sum | sed 's/^/ /; s/  / 0 /'; } |
    gpg --clearsign > InRelease
  gpgconf --kill gpg-agent
)
"#;

const BUILD: &str = "debian_toolchain(name = 't', suite = 's', packages = ['greeter'], exclude = ['/usr/share/doc'])
genrule(name = 'g', toolchain = ':t', outs = ['out'], cmd = '(greet; ls /usr/share) > $@')";

fn change_repository(workspace: &Workspace, server: &Server, script: &str) {
    workspace.shell(&format!("{FUNCTIONS}{script}"));
    server.mirror(&workspace.path("../www"));
}

pub fn with_repository() -> (Workspace, Server) {
    let (workspace, server) = (Workspace::new(&[("BUILD.forge", BUILD)]), Server::start());
    tiny_root::write(&workspace, "../base");
    workspace.write("../greeter/bin/greeter-1", "#!/bin/sh\ncat /usr/share/words/hello");
    workspace.write(
        "../greeter/DEBIAN/postinst",
        "#!/bin/sh\nupdate-alternatives --install /usr/bin/greet greet /bin/greeter-1 1\n",
    );
    workspace.write("../words/usr/share/words/hello", "hello\n");
    workspace.write("../words/usr/share/doc/words", "");
    workspace.write("../unused/usr/share/unused", "");
    change_repository(
        &workspace,
        &server,
        "package d base 1 'Essential: yes'; package d greeter 1 'Depends: words (>= 1)\\nRecommends: unused'
        package d words 1; package d unused 1; publish d debian",
    );
    workspace.user_settings(&format!("[mirrors]\ndebian = '{}/d'\ndebian_keyring = '~/debian.asc'", server.url));
    (workspace, server)
}

#[test]
fn a_toolchain_is_the_closure_of_its_packages_and_stays_as_pinned() {
    let (workspace, server) = with_repository();
    assert_eq!(workspace.made(), "hello\nwords\n");
    let lock = workspace.read("forge.lock");
    assert!(lock.contains("pool/words_1.deb") && !lock.contains("unused") && !lock.contains("127.0.0.1"), "{lock}");

    change_repository(
        &workspace,
        &server,
        "echo hi > words/usr/share/words/hello; rm www/d/pool/words*; package d words 2; publish d debian",
    );
    workspace.forge("build :g --offline").exits(0).ran(&[]);
    std::fs::remove_dir_all(&workspace.cache).unwrap();
    workspace
        .forge("build :g")
        .exits(2)
        .says("pins words_1.deb, which the mirror no longer has")
        .says("forge lock --update //:t");
    workspace.forge("lock --update //:t").exits(0);
    assert_eq!(workspace.made(), "hi\nwords\n");
}

#[test]
fn a_vendors_repository_is_trusted_by_its_own_key_and_wins() {
    let (workspace, server) = with_repository();
    change_repository(
        &workspace,
        &server,
        "echo vendor > words/usr/share/words/hello; package v words 1; publish v vendor; cp *.asc my*/",
    );
    let line = format!("repositories = ['deb [signed-by=debian.asc] {}/v s main'], packages", server.url);
    workspace.replace("BUILD.forge", "packages", &line);
    workspace.forge("build :g").exits(1).says("is signed by the unknown key");
    workspace.replace("BUILD.forge", "debian.asc", "vendor.asc");
    assert_eq!(workspace.made(), "vendor\nwords\n");
    assert!(!workspace.read("forge.lock").contains("127.0.0.1"));
}

#[test]
fn a_flat_repository_may_have_a_key_that_signed_itself_with_sha1_but_not_such_an_index() {
    let publish_flat = |digest: &str| {
        format!(
            r#"echo flat > words/usr/share/words/hello; package v words 1; export GNUPGHOME=$PWD/old.keys
            [ -d old.keys ] || {{ mkdir -m700 old.keys; gpg -q --batch --passphrase '' --cert-digest-algo SHA1 \
              --allow-weak-key-signatures --quick-gen-key old rsa2048; gpg --armor --export > old.asc; cp old.asc my*/; }}
            gpg --list-packets old.asc | grep -q 'digest algo 2,'
            cd www/v; dpkg-scanpackages -m . 2> /dev/null > Packages
            {{ echo SHA256:; sha256sum Packages | sed 's/^/ /; s/  / 0 /'; }} | gpg --digest-algo {digest} --clearsign > InRelease
            gpgconf --kill gpg-agent"#
        )
    };
    let (workspace, server) = with_repository();
    let line = format!("repositories = ['deb [signed-by=old.asc] {}/v/ /'], packages", server.url);
    workspace.replace("BUILD.forge", "packages", &line);
    change_repository(&workspace, &server, &publish_flat("SHA1"));
    workspace.forge("build :g").exits(1).says("its digest is too weak");
    change_repository(&workspace, &server, &publish_flat("SHA512"));
    assert_eq!(workspace.made(), "flat\nwords\n");
}

#[test]
fn each_distribution_has_its_own_mirror_and_keys() {
    let (workspace, server) = with_repository();
    change_repository(
        &workspace,
        &server,
        "cp -r www/d www/u; rm www/u/pool/words*; echo ubuntu > words/usr/share/words/hello; package u words 2
        publish u ubuntu; cp -r www/u/dists/s www/u/dists/noble",
    );
    workspace.append(
        "../.config/forge/config.toml",
        &format!("\nubuntu = '{}/u'\nubuntu_keyring = '~/ubuntu.asc'", server.url),
    );
    assert_eq!(workspace.made(), "hello\nwords\n");
    for suite in ["noble", "ubuntu/s"] {
        workspace.write("BUILD.forge", &BUILD.replace("'s'", &format!("'{suite}'")));
        assert_eq!(workspace.made(), "ubuntu\nwords\n");
    }
}

#[test]
fn each_link_in_the_chain_of_trust_is_checked() {
    for (damage, complaint) in [
        ("sed -i 's/^Components: main/& x/' www/d/dists/s/InRelease", "has no good signature"),
        ("echo | xz >> $(find www -name Packages.xz)", "Packages.xz has the SHA-256"),
        ("echo >> www/d/pool/words_1.deb", "words_1.deb has the SHA-256"),
    ] {
        let (workspace, server) = with_repository();
        change_repository(&workspace, &server, damage);
        workspace.forge("build :g").exits(1).says(complaint).ran(&[]);
    }
}

#[test]
fn what_is_missing_is_named_with_its_cure() {
    let (workspace, _server) = with_repository();
    workspace.replace("BUILD.forge", "'greeter'", "'greter'");
    workspace.forge("build :g").exits(2).says("there is no package greter in s").says("did you mean `greeter`?");
    workspace.replace("BUILD.forge", "'s'", "'other'");
    workspace.forge("build :g").exits(2).says("there is no suite `other`");
    workspace.user_settings("");
    workspace
        .run(workspace.command("lock").env("PATH", "/nowhere"))
        .exits(5)
        .says("set `debian = \"URL\"` under `[mirrors]`");
}

#[test]
fn a_source_package_is_upstreams_tarballs_without_debians_changes() {
    let (workspace, server) = with_repository();
    change_repository(
        &workspace,
        &server,
        r#"mkdir -p lib-1.0 docs debian; touch lib-1.0/main.c docs/page debian/rules; pool=$PWD/www/d/pool
        tar -czf $pool/lib_1.0.orig.tar.gz lib-1.0; tar -czf $pool/lib_1.0.orig-docs.tar.gz docs; tar -czf $pool/lib_1.0-1.debian.tar.gz debian
        (cd $pool; sums() { for file in lib_*.gz; do echo " $($1 < $file | cut -d' ' -f1) $(stat -c%s $file) $file"; done; }
        printf 'Format: 3.0 (quilt)\nSource: lib\nBinary: lib\nVersion: 1.0-1\nChecksums-Sha256:\n%s\nFiles:\n%s\n' "$(sums sha256sum)" "$(sums md5sum)" > lib.dsc)
        publish d debian"#,
    );
    workspace.write(
        "BUILD.forge",
        "debian_source(name = 's', suite = 's', package = 'lib', version = '1.0', components = ['docs'])",
    );
    workspace.forge("build :s").exits(0);
    assert_eq!(workspace.listing("forge-out/s"), ["docs", "docs/page", "main.c"]);
    workspace.replace("BUILD.forge", "1.0", "2.0");
    workspace.forge("build :s").exits(2).says("it has 1.0-1");
}

#[test]
fn the_library_cache_and_the_list_of_authorities_are_made() {
    let (workspace, server) = with_repository();
    workspace.write("../base/usr/share/ca-certificates/mozilla/a.crt", "authority\n");
    change_repository(
        &workspace,
        &server,
        "install -D $(ls /sbin/ldconfig* | tail -1) base/sbin/ldconfig; package d base 1 'Essential: yes'; publish d debian",
    );
    workspace.replace(
        "BUILD.forge",
        "greet; ls /usr/share",
        "test -s /etc/ld.so.cache; cat /etc/ssl/certs/ca-certificates.crt",
    );
    assert_eq!(workspace.made(), "authority\n");
}
