//! Compiles `sdk.c`, and links it and a C library for the micro:bit.

#[path = "../c_library.rs"]
mod c_library;

fn main() {
    // Without the flag the compiler would drop or merge the calls under test.
    c_library::compiler().file("src/sdk.c").flag("-fno-builtin").compile("sdk");
    println!("cargo::rerun-if-changed=src/sdk.c");
    c_library::link(true);
}
