//! Typed caches that share their frames, against a shadow of their objects.
#![no_main]

#[path = "../../tests/support/host.rs"]
#[allow(dead_code, reason = "shared with the tests")]
mod host;

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::slice;

use framewright::map::Region;
use framewright::platform::{Hosted, Local, Platform};
use framewright::{Config, Frames, PhysRange, RawCache};
use framewright_fuzz::{Record, record_target};
use memmap2::MmapMut;

use host::{Smp, TestCpus, run_on};

const MIB: usize = 1 << 20;

thread_local! {
    static RAM: RefCell<MmapMut> = RefCell::new(MmapMut::map_anon(49 * MIB).unwrap());
}

record_target!(run);

fn run(mut machine: Record, calls: impl Iterator<Item = Record>) {
    let play = machine.one_of(&[
        play::<Smp> as fn(&mut [u8], Record, Vec<Record>),
        play::<Local<Smp>>,
        play::<Hosted<TestCpus, 256>>,
    ]);
    let size = machine.one_of(&[MIB / 4, 2 * MIB, 48 * MIB]);
    RAM.with_borrow_mut(|ram| {
        let skip = ram.as_ptr().align_offset(MIB);
        play(&mut ram[skip..][..size], machine, calls.collect());
    });
}

fn play<P: Platform>(ram: &mut [u8], mut machine: Record, calls: Vec<Record>) {
    run_on(0, 0);
    let home = Box::new(Frames::<P>::new());
    let (map, config) =
        (Region::usable(PhysRange::at(0, ram.len() as u64)), Config::new(ram.as_mut_ptr()).cpus(4));
    // SAFETY: the box outlives every use of the reference, and the RAM is borrowed for as long.
    let frames: &'static Frames<P> = unsafe {
        home.init(&mut [map], config).unwrap();
        &*std::ptr::from_ref(&*home)
    };
    frames.on_misuse(|_| {});
    let layouts = [(); 2].map(|()| {
        let size = 1 + machine.below_one_of(&[64, 600, 5000, 40_000]);
        Layout::from_size_align(size, 1 << machine.below(9)).unwrap()
    });
    let homes = Box::new(layouts.map(|layout| RawCache::new("fuzz", frames, layout)));
    // SAFETY: as for the frames; both caches are destroyed before their box goes.
    let caches: &'static [RawCache<P>; 2] = unsafe { &*std::ptr::from_ref(&*homes) };

    let (mut live, mut stale) = (BTreeMap::<NonNull<u8>, usize>::new(), Vec::new());
    let fill = |object: NonNull<u8>| (object.addr().get() % 251) as u8;
    // SAFETY: the object is live, has been filled, and is not used again.
    let free = |(object, which): (NonNull<u8>, usize)| unsafe {
        let bytes = slice::from_raw_parts(object.as_ptr(), layouts[which].size());
        assert!(bytes.iter().step_by(7).all(|&it| it == fill(object)), "an object was overwritten");
        caches[which].free(object).unwrap();
    };
    for (step, mut it) in calls.into_iter().enumerate() {
        let (kind, which, pick) = (it.below(16), it.below(2), it.below(1 << 16));
        let (count, layout) = (1 + it.below_one_of(&[1, 8, 300]), layouts[which]);
        match kind {
            0..6 => {
                for object in
                    (0..count.min(MIB / layout.size())).map_while(|_| caches[which].alloc().ok())
                {
                    let end = object.map_addr(|it| it.saturating_add(layout.size()));
                    let is_apart = |(other, &its): (&NonNull<u8>, &usize)| {
                        other.addr().get() + layouts[its].size() <= object.addr().get()
                    };
                    assert!(live.range(..end).next_back().is_none_or(is_apart), "objects overlap");
                    assert!(object.addr().get().is_multiple_of(layout.align()));
                    // SAFETY: the object has just been allocated.
                    unsafe { object.write_bytes(fill(object), layout.size()) };
                    live.insert(object, which);
                }
            }
            6..11 => {
                let all = live.keys().skip(pick % live.len().max(1)).step_by(1 + it.below(3));
                stale = all.take(count).copied().collect();
                stale.iter().filter_map(|object| live.remove_entry(object)).for_each(free);
            }
            11 | 12 => {
                let near =
                    stale.iter().chain(live.keys()).nth(pick % (stale.len() + live.len()).max(1));
                let shift = it.below_one_of(&[1, 1, 16, 70_000]);
                let object = near.map(|near| near.map_addr(|it| it.saturating_add(shift)));
                if let Some(object) = object.filter(|it| live.get(it) != Some(&which)) {
                    // SAFETY: no live object of that cache begins there, so the call must refuse it.
                    assert!(unsafe { caches[which].free(object) }.is_err(), "a bad free passed");
                }
            }
            13 => run_on(pick % 6, 0),
            14 => frames.tick(),
            _ => frames.drain(),
        }
        if step % 16 == 0 {
            assert_eq!(
                caches[which].stats().used,
                live.values().filter(|&&it| it == which).count() as u64
            );
            frames.validate().unwrap();
        }
    }
    live.into_iter().for_each(free);
    // SAFETY: neither is used again.
    caches.iter().for_each(|cache| unsafe { cache.destroy() }.unwrap());
    frames.drain();
    frames.validate().unwrap();
    assert_eq!(frames.stats().used.get(), 0, "frames were lost");
}
