//! `Memory` as this program's global allocator. The test harness itself starts on the boot heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::thread;

use framewright::platform::Hosted;
use framewright::{Config, Memory, PhysRange, map::Region};

#[global_allocator]
static MEMORY: Memory<Hosted, { 1 << 20 }> = Memory::new();

const RAM: usize = 32 << 20;

#[test]
fn the_standard_collections_work_before_and_after_the_start_and_a_report_allocates_nothing() {
    let count = if cfg!(miri) { 50 } else { 20_000 };
    let mut early: Vec<u32> = (0..50).collect();
    assert_eq!(MEMORY.stats().used(), MEMORY.stats().boot.used);
    // SAFETY: the RAM is fresh, and never freed.
    unsafe {
        let ram = System.alloc(Layout::from_size_align(RAM, 4096).unwrap());
        MEMORY.init(&mut [Region::usable(PhysRange::at(0, RAM as u64))], Config::new(ram)).unwrap();
    }
    early.extend(50..count);
    let names: Arc<BTreeMap<_, _>> = Arc::new(early.iter().map(|&n| (n, n.to_string())).collect());
    let readers = [names.clone(), names].map(|names| {
        thread::spawn(move || names.values().cloned().map(Box::new).collect::<Vec<_>>())
    });
    for reader in readers {
        assert!(
            reader.join().unwrap().iter().map(|name| name.parse::<u32>().unwrap()).eq(0..count)
        );
    }

    let activity = || (MEMORY.classes().map(|class| class.requests).sum::<u64>(), MEMORY.stats());
    let (mut page, before) = ([0; 8192], activity());
    write!(&mut page[..], "{}", MEMORY.report()).unwrap();
    assert_eq!(activity(), before);
    assert!(String::from_utf8_lossy(&page).contains(if cfg!(feature = "debug") {
        "heap-104"
    } else {
        "heap-24"
    }));
    assert_eq!(MEMORY.frames().stats().misuses, 0);
    MEMORY.validate().unwrap();
}
