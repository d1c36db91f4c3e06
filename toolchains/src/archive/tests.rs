//! Archives that real tools write, and ones that none would.

use std::io::Write;
use std::process::Command;

use super::limits::MOST_NAME_BYTES;
use super::*;

fn with_store<T>(work: impl FnOnce(&Store) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    work(&Store::open(folder.path(), forge_cache::DigestFunction::Blake3).unwrap())
}

fn unpack_bytes(bytes: &[u8]) -> Result<Tree> {
    with_store(|store| unpack(store, &store.add_bytes(bytes).unwrap(), "a.tar"))
}

fn error_of(bytes: &[u8]) -> String {
    unpack_bytes(bytes).unwrap_err().to_string()
}

fn header(kind: EntryType, path: &[u8], size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path);
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn file_header(path: &[u8], size: u64) -> Vec<u8> {
    header(EntryType::Regular, path, size)
}

fn with_records(records: &[(&str, &str)], content: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_bytes()))).unwrap();
    builder.append(tar::Header::from_byte_slice(&file_header(b"a", content.len() as u64)), content).unwrap();
    builder.into_inner().unwrap()
}

fn output_of(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new("sh").args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", output.stderr.as_bstr());
    output.stdout
}

fn paths(tree: &Tree) -> Vec<String> {
    tree.iter().map(|(path, _)| path.to_string()).collect()
}

#[test]
fn paths_stay_inside_the_tree() {
    let tree = unpack_bytes(&file_header(b"/./a//b", 0)).unwrap();
    assert!(matches!(tree.get(b"a/b"), Some(Entry::File { mode: forge_cache::Mode::PROGRAM, .. })));
    assert_eq!(error_of(&file_header(b"a/../../b", 0)), "cannot unpack a.tar: the path a/../../b leads out of it");
}

#[test]
fn a_sparse_file_unpacks_to_its_own_name_and_bytes_in_every_format() {
    let make = "mkdir d; truncate -s 3M d/data.bin; echo after > d/next
        for at in $(seq 60); do echo $at | dd of=d/data.bin bs=32K seek=$at conv=notrunc; done; tar -c d";
    let whole = unpack_bytes(&output_of(make)).unwrap();
    assert_eq!(paths(&whole), ["d", "d/data.bin", "d/next"]);
    for format in ["gnu", "posix --sparse-version=0.0", "posix --sparse-version=0.1", "posix --sparse-version=1.0"] {
        let archive = output_of(&format!("{make} -S --hole-detection=raw --format={format}"));
        assert!(archive.len() < 1 << 20, "{format}");
        assert!(unpack_bytes(&archive).unwrap().iter().eq(whole.iter()), "{format}");
    }
}

#[test]
fn a_sparse_file_whose_map_does_not_fit_its_data_is_refused() {
    let with_map = |map| with_records(&[("GNU.sparse.size", "10"), ("GNU.sparse.map", map)], b"data");
    assert!(unpack_bytes(&with_map("1,2,6,2")).is_ok());
    for map in ["6,2,1,2", "1,2,2,2", "8,4", "0,3", "0,5", "0,4,6", "x,4", "18446744073709551615,4"] {
        assert!(error_of(&with_map(map)).contains("wrong map"), "{map}");
    }
    assert!(error_of(&with_records(&[("GNU.sparse.major", "2")], b"")).contains("unknown format"));
}

#[test]
fn zstd_may_have_a_long_window_or_start_with_a_skippable_frame() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.write_all(&file_header(b"a", 0)).and_then(|()| encoder.flush()).unwrap();
    let frame = encoder.finish().unwrap();
    // In a frame of unknown size the sixth byte names the window, here that of `--long=30`.
    let long = [&frame[..5], &[(30 - 10) << 3], &frame[6..]].concat();
    assert!(zstd::decode_all(long.as_slice()).unwrap_err().to_string().contains("too much memory"));
    let skipping = |first: u8| [&[first, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9], frame.as_slice()].concat();
    for archive in [long, skipping(0x50), skipping(0x5f)] {
        assert_eq!(paths(&unpack_bytes(&archive).unwrap()), ["a"]);
    }
}

#[test]
fn a_plain_member_whose_name_ends_in_a_slash_is_a_folder() {
    let tree = unpack_bytes(&[&b"d/a"[..], b"d/", b"empty/"].map(|path| file_header(path, 0)).concat()).unwrap();
    assert_eq!(paths(&tree), ["d", "d/a", "empty"]);
    assert_eq!(tree.get(b"empty"), Some(&Entry::FOLDER));
}

#[test]
fn a_member_is_refused_by_its_header_if_too_large_and_by_its_end_if_cut_short() {
    let with_holes = with_records(&[("GNU.sparse.size", &(129u64 << 30).to_string())], b"");
    for archive in [file_header(b"a", 129 << 30), with_holes] {
        assert_eq!(error_of(&archive), "a.tar holds more than 128 GiB");
    }
    assert!(error_of(&file_header(b"a", 100 << 30)).contains("cut short"));
}

#[test]
fn a_zip_file_is_refused_by_its_list_before_any_member_is_read() {
    let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
    for number in 0..40 {
        zip.start_file(format!("f{number}"), zip::write::SimpleFileOptions::default()).unwrap();
    }
    let mut bytes = zip.finish().unwrap().into_inner();
    for entry in bytes.find_iter(b"PK\x01\x02").collect::<Vec<_>>() {
        bytes[entry + 24..entry + 28].copy_from_slice(&4_000_000_000u32.to_le_bytes());
    }
    assert_eq!(error_of(&bytes), "a.tar holds more than 128 GiB");
}

#[test]
fn entries_and_names_are_limited_and_each_folder_counts_once_listed_or_not() {
    let archive = [header(EntryType::Directory, b"a", 0), file_header(b"a/b/c", 0), file_header(b"a/b/d", 0)].concat();
    let with_room = |entries: usize, name_bytes: usize| {
        with_store(|store| {
            let nothing = Exclude::default();
            let mut reading = Reading::new(store, "a.tar", &nothing);
            (reading.tally.entries, reading.tally.name_bytes) =
                (limits::MOST_ENTRIES - entries, MOST_NAME_BYTES - name_bytes);
            reading.tar(archive.as_slice()).map(drop).map_err(|error| error.to_string())
        })
    };
    assert_eq!(with_room(4, 14), Ok(()));
    assert_eq!(with_room(3, 14).unwrap_err(), "a.tar holds more than 2000000 entries");
    assert_eq!(with_room(4, 13).unwrap_err(), "a.tar holds more than 512 MiB of names");
}

#[test]
fn a_path_is_limited_in_depth_and_length() {
    let named = |parts: &[&str]| with_records(&[("path", &parts.join("/"))], b"");
    assert_eq!(paths(&unpack_bytes(&named(&["a"; 256])).unwrap()).len(), 256);
    assert!(error_of(&named(&["a"; 257])).contains("more than 256 parts"));
    assert!(error_of(&named(&[&"a".repeat(256)])).contains("longer than Linux allows"));
    assert!(error_of(&named(&["a".repeat(200).as_str(); 21])).contains("longer than Linux allows"));
}

#[test]
fn a_huge_header_is_refused_unread_and_a_large_excluded_file_is_not_taken_for_one() {
    let read = |archive: &mut dyn Read| {
        let exclude = Exclude::new(&["large".into()]).unwrap();
        with_store(|store| tar_members(store, archive, "a.tar", &exclude)).map(|members| members.len())
    };
    for kind in [EntryType::GNULongName, EntryType::GNULongLink, EntryType::XHeader] {
        let mut rest = io::repeat(b'a').take(64 << 20);
        let error = read(&mut header(kind, b"x", 60 << 30).as_slice().chain(&mut rest)).unwrap_err();
        assert_eq!(error.to_string(), "cannot unpack a.tar: a header in it is larger than 1 MiB");
        assert!(rest.limit() > 62 << 20);
    }
    let archive = [file_header(b"large", 2 << 20), vec![1; 2 << 20], file_header(b"small", 0)].concat();
    assert_eq!(read(&mut archive.as_slice()).unwrap(), 1);
}

#[test]
fn a_package_cannot_multiply_its_limits_by_repeating_a_part() {
    let mut package = ar::Builder::new(Vec::new());
    for name in ["control.tar", "data.tar", "data.tar"] {
        package.append(&ar::Header::new(name.into(), 512), file_header(b"a", 0).as_slice()).unwrap();
    }
    let error = with_store(|store| {
        let blob = store.add_bytes(&package.into_inner().unwrap()).unwrap();
        crate::debian::Package::read(store, &blob, "a.deb", &Exclude::default()).map(drop).unwrap_err()
    });
    assert_eq!(error.to_string(), "a.deb is no Debian package: a part comes twice");
}
