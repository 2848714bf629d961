//! The lab's readers on any text, under the checks of `cargo lab fuzz`.
#![no_main]
#![allow(dead_code, reason = "the lab's commands are not run")]

#[path = "../../lab/src/cpu.rs"]
mod cpu;
#[path = "../../lab/src/direct_map.rs"]
mod direct_map;
#[path = "../../lab/src/fuzz.rs"]
mod fuzz;
#[path = "../../lab/src/input/mod.rs"]
mod input;
#[path = "../../lab/src/map.rs"]
mod map;
#[path = "../../lab/src/output.rs"]
mod output;
#[path = "../../lab/src/picture/mod.rs"]
mod picture;
#[path = "../../lab/src/ram.rs"]
mod ram;
#[path = "../../lab/src/replay/mod.rs"]
mod replay;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    fuzz::exercise(&text).unwrap();
    // With its old checksum a changed record never gets past the first test.
    if text.contains("@fw1 ") {
        let reseal = |line: &str| input::capture::resealed(line).unwrap_or_else(|| line.into());
        fuzz::exercise(&Vec::from_iter(text.lines().map(reseal)).join("\n")).unwrap();
    }
});

// libFuzzer's own changes seldom replace a whole word by a number at an edge.
libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, limit: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    if rng.bool() {
        return libfuzzer_sys::fuzzer_mutate(buffer, size, limit);
    }
    let mut lines =
        Vec::from_iter(String::from_utf8_lossy(&buffer[..size]).split('\n').map(String::from));
    let line = rng.usize(..lines.len());
    lines[line] = fuzz::damage(&lines[line], &mut rng);
    let text = lines.join("\n");
    let size = text.len().min(limit);
    buffer[..size].copy_from_slice(&text.as_bytes()[..size]);
    size
});
