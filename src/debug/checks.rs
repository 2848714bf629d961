//! Finding a block's header, looking for damage, and naming what was found.
//!
//! No address is read until the engine has vouched for it, so a bad pointer is as harmless as without the feature.

use core::ops::Range;

use super::header::{Damage, FRONT, Header, Word, pointer};
use super::layer::Found;
use super::ledger::{Taken, Walk};
use super::{Block, Engine, Inspect, Layer, Ledger, Since};
use crate::base::hint::MAY_BE_BOARD;
use crate::base::poison::{PATTERN, first_other};
use crate::base::unwind::Finally;
use crate::{Misuse, MisuseKind};

/// How far back a search for another header goes.
const SEARCH: usize = if MAY_BE_BOARD { 4 << 10 } else { 64 << 10 };

impl<E: Engine> Layer<E> {
    /// A board's sum misses one damaged header in 256, so there its links and its size must make sense too.
    #[inline(always)]
    pub(super) fn is_sound(&self, header: Header) -> bool {
        header.adds_up() && (!MAY_BE_BOARD || self.is_plausible(header))
    }

    fn is_plausible(&self, header: Header) -> bool {
        let is_link = |link: usize| link == 0 || link.is_multiple_of(8) && self.0.holds(link);
        (header.is_freed() || is_link(header.get(Word::Older)))
            && is_link(header.get(Word::Newer))
            && self.0.holds(header.end() - 1)
    }

    pub(super) fn describe(&self, header: Header) -> Block {
        header.describe(self.0.name())
    }

    #[cold]
    pub(super) fn misuse(&self, kind: MisuseKind, address: usize, block: Option<Block>) -> Misuse {
        Misuse { block, found: Some(self.here().origin()), ..kind.at(address as u64) }
    }

    /// The engine's block that has `address` and a header's room before it. It starts at the header, or as far before
    /// `address` as the block is aligned.
    ///
    /// # Safety
    ///
    /// If there is one, it is the caller's.
    #[inline(always)]
    pub(super) unsafe fn whole_around(&self, address: usize) -> Option<Range<usize>> {
        // SAFETY: any other block that is found is only measured.
        let around =
            |start| unsafe { self.0.starts_block(start) }.filter(|whole| address <= whole.end);
        around(Header::place(address)).or_else(|| {
            let mut bits = FRONT.ilog2() + 1..=address.trailing_zeros().min(usize::BITS - 1);
            bits.find_map(|bits| around(address.wrapping_sub(1 << bits)))
        })
    }

    /// The block at `address`, live or in quarantine.
    ///
    /// # Safety
    ///
    /// As for `whole_around`.
    #[inline(always)]
    pub(super) unsafe fn find(&self, address: usize) -> Result<Found, Misuse> {
        // SAFETY: the header's place lies in the engine's block.
        unsafe {
            let whole = self.whole_around(address).ok_or_else(|| self.no_block(address))?;
            let header =
                Header::at(Header::place(address)).ok_or(MisuseKind::Foreign.at(address as u64))?;
            let found = Found { header, whole };
            if self.is_at(&found, address) { Ok(found) } else { self.find_again(found, address) }
        }
    }

    #[inline(always)]
    pub(super) fn is_at(&self, Found { header, whole }: &Found, address: usize) -> bool {
        self.is_sound(*header) && header.block().start == address && header.end() <= whole.end
    }

    /// # Safety
    ///
    /// As for `whole_around`.
    #[inline(always)]
    pub(super) unsafe fn find_live(
        &self,
        address: usize,
        size: Option<usize>,
    ) -> Result<Found, Misuse> {
        // SAFETY: a block around `address` is the caller's, so nothing releases it meanwhile.
        let found = unsafe { self.find(address) }?;
        let kind = match size {
            _ if found.header.is_freed() => MisuseKind::Double,
            Some(size) if found.header.block().len().wrapping_sub(size) >= self.0.step() => {
                MisuseKind::WrongSize
            }
            _ => return Ok(found),
        };
        Err(self.misuse(kind, address, Some(self.describe(found.header))))
    }

    /// Names the free of an address that has no header's room before it.
    ///
    /// # Safety
    ///
    /// As for `whole_around`.
    #[cold]
    unsafe fn no_block(&self, address: usize) -> Misuse {
        if let Some(block) = self.0.buried_at(address) {
            return self.misuse(MisuseKind::Double, address, Some(block));
        }
        // SAFETY: the block is only looked for.
        let found = [address, Header::place(address)].map(|at| unsafe { self.0.block_at(at) });
        let kind = match found {
            // A slab takes any address inside a slot for an interior one, whether the slot is free or not.
            [Err(MisuseKind::Interior), Err(MisuseKind::Double)] if !MAY_BE_BOARD => {
                MisuseKind::Double
            }
            [found, _] => found.err().unwrap_or(MisuseKind::Interior),
        };
        if kind == MisuseKind::Interior
            // SAFETY: only a program that has already made a bad free can race with this search.
            && let Some((block, _)) = unsafe { self.block_before(address) }
            && address as u64 <= block.address + block.size.get()
        {
            return self.misuse(kind, address, Some(block));
        }
        self.misuse(kind, address, None)
    }

    /// The nearest block that starts below `address`, and the damage to its red zones.
    ///
    /// # Safety
    ///
    /// The blocks there are not being released.
    #[cold]
    unsafe fn block_before(&self, address: usize) -> Option<(Block, Option<Damage>)> {
        let mut starts =
            (address.saturating_sub(SEARCH)..address).rev().filter(|it| it.is_multiple_of(8));
        // SAFETY: each header's place lies in the block that was found.
        starts.find_map(|start| unsafe { self.block_near(&self.whole_around(start)?, start) })
    }

    /// The block whose header is where that of one at `start` would be, and the damage to its red zones.
    ///
    /// # Safety
    ///
    /// That place lies in `whole`, which is a block of the engine's.
    unsafe fn block_near(
        &self,
        whole: &Range<usize>,
        start: usize,
    ) -> Option<(Block, Option<Damage>)> {
        // SAFETY: the zones are read only if the header is sound.
        unsafe {
            let header = Header::at(Header::place(start))?;
            let is_block = || self.is_sound(header) && header.end() <= whole.end;
            self.0.ledger().with(|_| is_block().then(|| (self.describe(header), header.damage())))
        }
    }

    /// A look at a header without the lock has failed.
    ///
    /// # Safety
    ///
    /// As for `whole_around`, which has given the block.
    #[cold]
    unsafe fn find_again(&self, found: Found, address: usize) -> Result<Found, Misuse> {
        let Found { header, ref whole } = found;
        // SAFETY: the header and its zones lie in that block.
        unsafe {
            let (is_there, mended) = self.0.ledger().with(|ledger| {
                let mended =
                    (header.end() <= whole.end).then(|| self.mend(ledger, header)).flatten();
                (self.is_at(&found, address), mended)
            });
            if let Some((at, block)) = mended {
                self.0.tell(self.misuse(MisuseKind::Underflow, at, Some(block)), true);
            }
            if is_there {
                return Ok(found);
            }
            // Any other address in the engine's block is an interior one. A guarded block may begin anywhere in its first page.
            let aligned = (FRONT.ilog2()..usize::BITS).map(|bits| 1 << bits);
            let mut fronts = aligned
                .take_while(|&it| it <= whole.len())
                .chain((FRONT..whole.len().min(SEARCH)).step_by(8));
            match fronts.find_map(|front| self.block_near(whole, whole.start + front)) {
                Some((block, _)) => Err(self.misuse(MisuseKind::Interior, address, Some(block))),
                None => Err(self.overwritten(header)),
            }
        }
    }

    /// On a board, a write to the word before a block takes the header's sum with it. If its neighbours vouch for the rest,
    /// this puts the sum and the red zones back, and returns where the damage began.
    fn mend(&self, ledger: &Ledger, header: Header) -> Option<(usize, Block)> {
        let is_suspect =
            MAY_BE_BOARD && !header.adds_up() && !header.is_front_whole() && !header.is_freed();
        if !is_suspect || !self.is_plausible(header) {
            return None;
        }
        // SAFETY: a plausible link is aligned and in RAM, and so is the end of the block.
        unsafe {
            let returns = |link, back| {
                Header::at(header.get(link)).map(|it| it.get(back) == header.address())
            };
            let is_linked = returns(Word::Older, Word::Newer).unwrap_or(true)
                && returns(Word::Newer, Word::Older).unwrap_or_else(|| ledger.is_newest(header));
            (is_linked && header.damage()?.0 == MisuseKind::Underflow).then(|| {
                header.paint();
                (header.seal(), self.describe(header))
            })
        }
    }

    /// Names the damage to a header. If the block before it has overflowed, that is the cause.
    #[cold]
    fn overwritten(&self, header: Header) -> Misuse {
        // SAFETY: this can race only once the program has corrupted its heap.
        match unsafe { self.block_before(header.address()) } {
            Some((block, Some((kind @ MisuseKind::Overflow, at)))) => {
                self.misuse(kind, at, Some(block))
            }
            _ if header.is_front_whole() => {
                self.misuse(MisuseKind::Overflow, header.address(), None)
            }
            _ => self.misuse(MisuseKind::Underflow, header.address() + FRONT - 1, None),
        }
    }

    /// Tells of damage to the red zones of a block, and puts them back.
    ///
    /// # Safety
    ///
    /// The header is sound, and its block is live and the caller's.
    #[inline(always)]
    pub(super) unsafe fn vouch(&self, header: Header) {
        // SAFETY: so the zones are there. A walk reads them under the lock.
        unsafe {
            if let Some((kind, at)) = header.damage() {
                self.0.ledger().with(|_| header.paint());
                self.0.tell(self.misuse(kind, at, Some(self.describe(header))), true);
            }
        }
    }

    /// Checks a block that was in quarantine, and puts its patterns back.
    ///
    /// # Safety
    ///
    /// It is from `Ledger::take`.
    #[inline(always)]
    pub(super) unsafe fn check_freed(&self, taken: Taken) -> Result<(), Misuse> {
        let header = taken.map_err(|header| self.overwritten(header))?;
        let (start, len) = (pointer(header.block().start), header.block().len());
        // SAFETY: the header is sound, the block was filled, and it is the caller's alone.
        unsafe {
            let Some(at) = first_other::<PATTERN>(start, len).or_else(|| Some(header.damage()?.1))
            else {
                return Ok(());
            };
            start.write_bytes(PATTERN, len);
            header.paint();
            Err(self.misuse(MisuseKind::WriteAfterFree, at, Some(self.describe(header))))
        }
    }

    /// Passes each live block to `visit`, with the damage to its red zones if it `checks` them.
    fn each(
        &self,
        since: Since,
        checks: bool,
        mut visit: impl FnMut(Block, Option<Damage>) -> Result<(), Misuse>,
    ) -> Result<(), Misuse> {
        let (ledger, walk) = (self.0.ledger(), &Walk::default());
        // SAFETY: the walk ends when this returns or unwinds.
        ledger.with(|ledger| unsafe { ledger.begin_walk(walk) });
        let _end = Finally(|| ledger.with(|ledger| ledger.end_walk(walk)));
        while let Some(step) = ledger.with(|ledger| {
            let header =
                walk.next.get().filter(|&it| since == Since::Start || ledger.mark != Some(it))?;
            let mended = checks.then(|| self.mend(ledger, header)).flatten();
            if !self.is_sound(header) {
                return Some(Err(header));
            }
            // SAFETY: a sound header links to a live block, and its own stays while the lock is held.
            unsafe {
                walk.next.set(Header::at(header.get(Word::Older)));
                let damage = checks.then(|| header.damage()).flatten().inspect(|_| header.paint());
                let damage = mended.map(|(at, _)| (MisuseKind::Underflow, at)).or(damage);
                Some(Ok((self.describe(header), damage)))
            }
        }) {
            let (block, damage) = step.map_err(|header| self.overwritten(header))?;
            visit(block, damage)?;
        }
        Ok(())
    }

    fn first_damage(&self) -> Result<(), Misuse> {
        self.each(Since::Start, true, |block, damage| {
            damage.map_or(Ok(()), |(kind, at)| Err(self.misuse(kind, at, Some(block))))
        })?;
        // Each block leaves its queue to be read with no lock held, and joins it again at the back.
        let ledger = self.0.ledger();
        for (queue, len) in ledger.with(|ledger| ledger.lengths()).into_iter().enumerate() {
            for taken in (0..len).map_while(|_| ledger.with(|ledger| self.take(ledger, queue))) {
                // SAFETY: it is from `take`.
                let outcome = unsafe { self.check_freed(taken) };
                if let Ok(header) = taken {
                    ledger.with(|ledger| ledger.hold(header));
                }
                outcome?;
            }
        }
        Ok(())
    }
}

impl<E: Engine> Inspect for Layer<E> {
    fn mark(&self) {
        self.0.ledger().with(Ledger::set_mark);
    }

    fn walk(&self, since: Since, visit: &mut dyn FnMut(Block)) -> Result<(), Misuse> {
        self.each(since, false, |block, _| {
            visit(block);
            Ok(())
        })
    }

    fn check_blocks(&self) -> Result<(), Misuse> {
        self.first_damage().inspect_err(|&misuse| self.0.tell(misuse, false))
    }
}
