//! Each part of the library imports only from the parts before it, as `docs/architecture.md` says.

use std::fs;
use std::path::Path;

const LAYERS: [&str; 16] = [
    "base",
    "platform",
    "sync",
    "debug",
    "map",
    "allocator_api",
    "arena",
    "frames",
    "frame_data",
    "slab",
    "heap",
    "memory",
    "paging",
    "vm",
    "sweep",
    "observe",
];
const PARTS_OF_FRAMES: [&str; 5] = ["meta", "zone", "alloc", "pressure", "boot"];

/// The code of a file or of a folder, without its comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path.with_extension("rs")).unwrap();
    text.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The names that `code` takes straight from the module that `prefix` names.
fn imports<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(list) => {
            list[..list.find('}').unwrap()].split(',').flat_map(|it| words(it).next()).collect()
        }
        None => words(rest).take(1).collect::<Vec<_>>(),
    };
    code.split(prefix).skip(1).flat_map(names).collect()
}

#[test]
#[cfg_attr(miri, ignore = "reads files")]
fn imports_point_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = code(&source.join("lib"));
    for (index, layer) in LAYERS.into_iter().enumerate() {
        let code = code(&source.join(layer));
        for later in &LAYERS[index + 1..] {
            let exported = imports(&root, &format!("pub use {later}::"));
            let is_later = |name: &&str| name == later || exported.contains(name);
            assert_eq!(imports(&code, "crate::").into_iter().find(is_later), None, "in {layer}");
        }
    }
    for (index, part) in PARTS_OF_FRAMES.into_iter().enumerate() {
        let code = code(&source.join("frames").join(part));
        let is_earlier = |name: &&str| *name == "error" || PARTS_OF_FRAMES[..index].contains(name);
        let used = imports(&code, "crate::frames::");
        assert!(used.iter().all(is_earlier) && (index == 0) == used.is_empty(), "{part}: {used:?}");
        assert!(!words(&code).any(|word| word == "Frames"), "{part} knows the public face");
    }
}
