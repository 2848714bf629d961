//! Compiles FreeRTOS's heap, and links newlib-nano's.

#[path = "../c_library.rs"]
mod c_library;
#[path = "../freertos_source.rs"]
mod freertos_source;

fn main() {
    let kernel = freertos_source::find().expect("Cargo finds FreeRTOS");
    let mut build = c_library::compiler();
    build
        .include("src")
        .include(kernel.join("include"))
        .include(kernel.join("portable/GCC/ARM_CM0"));
    build.file(kernel.join("portable/MemMang/heap_5.c")).file("src/peers.c").compile("peers");
    println!("cargo::rerun-if-changed=src");
    c_library::link(false);
}
