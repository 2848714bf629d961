//! Compiles `sdk.c`, and links it and newlib-nano for the micro:bit.

use std::path::Path;

fn main() {
    let mut build = cc::Build::new();
    build.file("src/sdk.c").flag("--specs=nano.specs").warnings_into_errors(true);
    // Without this the compiler would drop or merge the calls under test.
    build.flag("-fno-builtin").compile("sdk");

    for library in ["c_nano", "nosys", "gcc"] {
        let mut gcc = build.get_compiler().to_command();
        let found =
            gcc.arg(format!("-print-file-name=lib{library}.a")).output().expect("it ran above");
        let path = String::from_utf8(found.stdout).expect("the path is text");
        let folder = Path::new(path.trim_end()).parent().expect("a file has a folder");
        println!("cargo::rustc-link-search={}", folder.display());
        println!("cargo::rustc-link-arg=-l{library}");
    }

    println!("cargo::rerun-if-changed=src/sdk.c");
    println!("cargo::rerun-if-changed=../microbit/memory.x");
    println!("cargo::rustc-link-search={}/../microbit", env!("CARGO_MANIFEST_DIR"));
    for argument in ["--nmagic", "-Tlink.x", "-Tdefmt.x"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}
