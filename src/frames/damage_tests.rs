//! `validate` notices each kind of damage to the records, and names it.

use core::mem::forget;
use std::string::ToString;
use std::vec;

use super::descriptor::{Block, BlockIndex, Holding, Kind, Lifetime, State, Tag};
use super::pool::Pool;
use super::table::Stretch;
use super::{Config, Frames};
use crate::PhysRange;
use crate::extent::{Extent, Frame};
use crate::map::Region;
use crate::platform::{Hosted, Local};
use crate::sync::Ordering::Relaxed;

type Damage = fn(&mut Pool<'_, '_>, &Stretch);

// Block n has the frames from 512 n on.
/// Holds 512..520 and 600, so its holes are 80 and 423 frames long.
const BROKEN: BlockIndex = BlockIndex(1);
/// The ends of a free run. The last has been broken once.
const FIRST_FREE: BlockIndex = BlockIndex(2);
const LAST_FREE: BlockIndex = BlockIndex(3);
/// The blocks of one held run.
const HEAD: BlockIndex = BlockIndex(4);
const BODY: BlockIndex = BlockIndex(5);

fn block<'a>(pool: &'a mut Pool<'_, '_>, index: BlockIndex) -> &'a mut Block {
    &mut pool.blocks[index.get()]
}

fn set_state(stretch: &Stretch, frame: u64, state: State) {
    stretch.state(Frame(frame)).store(state.0, Relaxed);
}

fn tag(stretch: &Stretch, frame: u64) {
    stretch.word(Frame(frame)).store(Tag::new(0).word(), Relaxed);
}

#[track_caller]
fn assert_named(finding: &str, damages: &[Damage]) {
    let range = |start: u64, end: u64| PhysRange::new(start * 4096, end * 4096);
    for (index, damage) in damages.iter().enumerate() {
        let (mut metadata, frames) = (vec![0u8; 1 << 16], Frames::<Local<Hosted>>::new());
        let config = Config::at_offset(0).mapped_below(0).metadata(&raw mut metadata[..]);
        // SAFETY: no frame is mapped, and the metadata outlives the allocator.
        unsafe { frames.init(&mut [Region::usable(range(512, 3584))], config) }.unwrap();
        for (start, end) in [(512, 520), (600, 601), (2048, 3072)] {
            forget(frames.claim(range(start, end)).unwrap());
        }
        drop(frames.claim(range(1536, 1538)).unwrap());
        frames.drain();
        frames.validate().unwrap();

        let stretch = frames.stretch_at(Frame(512)).unwrap();
        stretch.zone().lock::<Local<Hosted>, _>(|pool| damage(pool, stretch));
        let found = frames.validate().map_err(|it| it.to_string());
        assert!(found.as_ref().is_err_and(|it| it.contains(finding)), "damage {index}: {found:?}");
    }
}

#[test]
fn damage_to_a_broken_block_is_found() {
    assert_named("free count", &[|pool, _| block(pool, BROKEN).free -= 1]);
    assert_named(
        "holes are misjudged",
        &[
            |pool, _| block(pool, BROKEN).others = 79,
            |pool, _| block(pool, BROKEN).hole_length += 1,
            |pool, _| block(pool, BROKEN).hole_length -= 1,
            |pool, _| (block(pool, BROKEN).hole_start, block(pool, BROKEN).others) = (600, 423),
        ],
    );
    assert_named(
        "misfiled",
        &[|pool, _| block(pool, BROKEN).bin -= 1, |pool, _| block(pool, BROKEN).stretch += 1],
    );
    assert_named(
        "list of broken blocks",
        &[
            |pool, _| block(pool, BROKEN).lifetime = Lifetime::Movable as u8,
            |pool, _| block(pool, BROKEN).previous = HEAD,
            |pool, _| pool.lists.broken[0].unlink(pool.blocks, BROKEN),
        ],
    );
}

#[test]
fn damage_to_the_free_list_is_found() {
    assert_named(
        "tags are wrong",
        &[
            |pool, _| block(pool, FIRST_FREE).length += 1,
            |pool, _| block(pool, LAST_FREE).length += 1,
            |pool, _| block(pool, FIRST_FREE).bin += 1,
        ],
    );
    assert_named(
        "free list is damaged",
        &[
            |pool, _| pool.lists.whole.unlink(pool.blocks, FIRST_FREE),
            |pool, _| {
                pool.lists.whole.unlink(pool.blocks, FIRST_FREE);
                pool.lists.whole.link(pool.blocks, LAST_FREE, 1);
            },
        ],
    );
}

#[test]
fn a_wrong_count_is_found() {
    assert_named(
        "zone's counts",
        &[
            |pool, _| pool.zone.free.add(1),
            |pool, _| pool.zone.purged.add(512),
            |pool, _| pool.lists.whole_blocks += 1,
        ],
    );
    assert_named("total is miscounted", &[|pool, _| pool.zone.total.add(1)]);
    assert_named("reserve is miscounted", &[|pool, _| block(pool, HEAD).state = State::RESERVE.0]);
}

#[test]
fn a_frame_in_two_places_or_in_none_is_found() {
    assert_named(
        "two places",
        &[
            |_, stretch| set_state(stretch, 700, State::MOVABLE),
            |_, stretch| set_state(stretch, 515, State::MOVABLE),
            |_, stretch| tag(stretch, 700),
            |pool, stretch| pool.record(stretch, Frame(512), Holding::sole(State::RUN, 9)),
        ],
    );
    assert_named(
        "is lost",
        &[
            |_, stretch| set_state(stretch, 600, State::NONE),
            |pool, stretch| {
                pool.take_extent(stretch, Extent::at(Frame(520), 1), Lifetime::Unmovable);
            },
        ],
    );
    assert_named(
        "a frame's record",
        &[|_, stretch| set_state(stretch, 1600, State::MOVABLE), |_, stretch| tag(stretch, 1600)],
    );
}

#[test]
fn a_cached_frame_cannot_stand_in_for_a_lost_one() {
    let (mut metadata, frames) = (vec![0u8; 1 << 17], Frames::<Local<Hosted>>::new());
    let config = Config::at_offset(0).mapped_below(0).metadata(&raw mut metadata[..]);
    let map = &mut [Region::usable(PhysRange::new(512 * 4096, 2048 * 4096))];
    // SAFETY: no frame is mapped, and the metadata outlives the allocator.
    unsafe { frames.init(map, config) }.unwrap();
    let [held, cached] = [(); 2].map(|()| frames.alloc().unwrap());
    let [lost, found] = [held.into_raw(), cached.start()].map(|it| it.get() / 4096);
    drop(cached);
    frames.validate().unwrap();

    let stretch = frames.stretch_at(Frame(lost)).unwrap();
    set_state(stretch, found, stretch.peek(Frame(lost)));
    set_state(stretch, lost, State::NONE);
    assert!(frames.validate().unwrap_err().to_string().contains("is lost"));
}

#[test]
fn damage_to_a_held_run_is_found() {
    assert_named(
        "belongs to no run",
        &[
            |pool, _| block(pool, HEAD).length = 512,
            |pool, _| block(pool, HEAD).length = 1000,
            |pool, _| pool.set_kind(HEAD, Kind::body(Lifetime::Unmovable)),
        ],
    );
    assert_named(
        "not its own",
        &[
            |pool, _| block(pool, HEAD).length += 1,
            |pool, _| pool.set_kind(BODY, Kind::head(Lifetime::Unmovable)),
        ],
    );
    assert_named(
        "record is damaged",
        &[
            |pool, _| *block(pool, HEAD).holders() = 0,
            |pool, _| block(pool, HEAD).length = 0,
            |pool, _| block(pool, HEAD).state = 200,
        ],
    );
}
