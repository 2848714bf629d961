//! Links the emulated program for the micro:bit. The library adds nothing to another board's link.

fn main() {
    println!("cargo::rerun-if-changed=../microbit/memory.x");
    println!("cargo::rustc-link-arg-bins=-L{}/../microbit", env!("CARGO_MANIFEST_DIR"));
    for argument in ["--nmagic", "-Tlink.x", "-Tdefmt.x"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
