//! Links for the micro:bit, and with defmt only if there are logs.

fn main() {
    println!("cargo::rerun-if-changed=../microbit/memory.x");
    println!("cargo::rustc-link-search={}/../microbit", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=--nmagic");
    println!("cargo::rustc-link-arg=-Tlink.x");
    if cfg!(any(feature = "logs", feature = "rtt")) {
        println!("cargo::rustc-link-arg=-Tdefmt.x");
    }
}
