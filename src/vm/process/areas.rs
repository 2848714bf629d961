//! The areas of a process: what each range of its addresses allows, and where its pages come from.
//!
//! Neighbours that are alike are one area. A change first takes the records that it needs, and then cannot fail.
#![forbid(unsafe_code)]

use core::num::NonZero;
use core::ops::Range;

use super::counted::{Ranges, Spare};
use super::object::Viewed;
use crate::Bytes;
use crate::paging::{Mmu, Rights};
use crate::vm::VmError;
use crate::vm::block::size_in_usize;
use crate::vm::tables::virt;

/// An area's part of a memory object.
pub(super) struct View<P: Mmu> {
    pub(super) object: Viewed<P>,
    /// An address plus this, wrapping, is an offset in the object. So the parts of an area are alike.
    pub(super) bias: u64,
    pub(super) is_shared: bool,
}

pub(super) struct Area<P: Mmu> {
    pub(super) rights: Rights,
    /// `None` for private memory that starts as zeroes.
    pub(super) view: Option<View<P>>,
}

/// Areas are alike if these are equal.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub(super) rights: Rights,
    view: Option<(NonZero<usize>, u64, bool)>,
}

impl<P: Mmu> Area<P> {
    pub(super) fn is_shared(&self) -> bool {
        self.view.as_ref().is_some_and(|it| it.is_shared)
    }

    pub(super) fn may_have(&self, rights: Rights) -> bool {
        self.view.as_ref().is_none_or(|it| it.object.allows(rights, it.is_shared))
    }

    #[inline]
    pub(super) fn is_reachable(&self) -> bool {
        self.view.as_ref().is_none_or(|it| it.object.is_reachable())
    }

    #[inline]
    pub(super) fn key(&self) -> Key {
        let view = self.view.as_ref().map(|it| (it.object.as_ptr().addr(), it.bias, it.is_shared));
        Key { rights: self.rights, view }
    }
}

impl<P: Mmu> Clone for Area<P> {
    fn clone(&self) -> Self {
        let view = self.view.as_ref().map(|it| View { object: it.object.clone(), ..*it });
        Self { rights: self.rights, view }
    }
}

pub(super) type Areas<P> = Ranges<Area<P>, P>;

/// The records for one change.
type Prepared<P> = [Option<Spare<Area<P>, P>>; 2];

impl<P: Mmu> Areas<P> {
    /// The area that holds both `address` and the byte before it.
    fn across(&mut self, address: usize) -> Option<(Range<usize>, &mut Area<P>)> {
        self.get(address).filter(|(range, _)| range.start < address)
    }

    /// Refuses to grow past `limit` by `added` areas, once those that lie wholly in `gone` have left.
    fn check_limit(&self, added: usize, gone: Range<usize>, limit: usize) -> Result<(), VmError> {
        let excess = (self.count() + added).saturating_sub(limit).min(added);
        let leaving = self
            .all_in(gone.clone())
            .filter(|(it, _)| gone.start <= it.start && it.end <= gone.end);
        if leaving.take(excess).count() == excess { Ok(()) } else { Err(VmError::TooManyAreas) }
    }

    /// Whether the area at `address` is like `key`, and so would become one with such a neighbour.
    fn is_like(&mut self, address: usize, key: Key) -> bool {
        self.get(address).is_some_and(|(_, area)| area.key() == key)
    }

    /// Prepares to [`replace`](Self::replace) what is in `range` by `new`.
    pub(super) fn prepare_to_replace(
        &mut self,
        range: Range<usize>,
        new: Option<Area<P>>,
        limit: usize,
    ) -> Result<Prepared<P>, VmError> {
        let around =
            self.across(range.start).filter(|it| it.0.end > range.end).map(|it| it.1.clone());
        let beside = [range.start.wrapping_sub(1), range.end];
        let is_new =
            new.as_ref().is_some_and(|it| !beside.iter().any(|&at| self.is_like(at, it.key())));
        self.check_limit(usize::from(around.is_some()) + usize::from(is_new), range, limit)?;
        let spare = |area: Option<_>| area.map(|it| self.spare(it)).transpose();
        Ok([spare(around)?, spare(new)?])
    }

    /// Returns the areas that have gone. Dropping those may end a memory object.
    pub(super) fn replace(&mut self, range: Range<usize>, [around, new]: Prepared<P>) -> Self {
        let mut gone = self.empty();
        self.split(range.end, around);
        while let Some((found, _)) = self.first_in(range.clone())
            && let Some(node) = self.remove(found.start)
        {
            let outside = [found.start..range.start, range.end..found.end];
            match outside.into_iter().find(|it| !it.is_empty()) {
                Some(rest) => self.insert(node, rest),
                None => gone.insert(node, found),
            }
        }
        if let Some(new) = new {
            self.insert(new, range.clone());
            self.merge(range.start);
            self.merge(range.end);
        }
        gone
    }

    /// Prepares to [`protect`](Self::protect) `range`.
    pub(super) fn prepare_to_protect(
        &mut self,
        range: Range<usize>,
        rights: Rights,
        limit: usize,
    ) -> Result<Prepared<P>, VmError> {
        let mut next = range.start;
        while next < range.end {
            let (found, area) = self.get(next).ok_or(VmError::NotMapped(virt(next)))?;
            next = area.may_have(rights).then_some(found.end).ok_or(VmError::Forbidden)?;
        }
        let [lower, upper] = [range.start, range.end]
            .map(|end| self.across(end).filter(|it| it.1.rights != rights).map(|it| it.1.clone()));
        self.check_limit(lower.iter().chain(&upper).count(), 0..0, limit)?;
        let spare = |area: Option<_>| area.map(|it| self.spare(it)).transpose();
        Ok([spare(lower)?, spare(upper)?])
    }

    pub(super) fn protect(&mut self, range: Range<usize>, rights: Rights, prepared: Prepared<P>) {
        let [lower, upper] = prepared;
        self.split(range.start, lower);
        self.split(range.end, upper);
        let mut next = range.start;
        while next < range.end
            && let Some((found, area)) = self.get(next)
        {
            (area.rights, next) = (rights, found.end);
            self.merge(found.start);
        }
        self.merge(range.end);
    }

    /// Gives the part of an area from `address` on to `copy`, if there is one.
    fn split(&mut self, address: usize, copy: Option<Spare<Area<P>, P>>) {
        if let Some(copy) = copy
            && let Some(node) = self.remove(address)
        {
            let whole = node.range.clone();
            self.insert(node, whole.start..address);
            self.insert(copy, address..whole.end);
        }
    }

    /// Makes one of the areas that meet at `address`, if they are alike.
    fn merge(&mut self, address: usize) {
        let upper =
            self.get(address).filter(|it| it.0.start == address).map(|(it, area)| (it, area.key()));
        if let Some((upper, key)) = upper
            && self.is_like(address.wrapping_sub(1), key)
            && let Some(lower) = self.remove(address - 1)
        {
            self.remove(address);
            let start = lower.range.start;
            self.insert(lower, start..upper.end);
        }
    }

    /// The highest free range of `size` bytes, which starts at a multiple of `align` if there is room for that.
    pub(super) fn find_place(&self, asked: Bytes, align: usize) -> Result<Range<usize>, VmError> {
        let size = size_in_usize(asked);
        let padded = size.checked_add(align - P::FRAME_SIZE).filter(|_| size >= align);
        let aligned =
            padded.and_then(|it| self.last_gap(it)).map(|end| (end - size) & !(align - 1));
        match aligned.or_else(|| Some(self.last_gap(size)? - size)) {
            Some(start) => Ok(start..start + size),
            None => Err(VmError::NoAddresses { asked, largest: Bytes::of(self.widest_gap()) }),
        }
    }

    /// Refuses a range in which there is an area.
    pub(super) fn vacant(&self, range: Range<usize>) -> Result<Range<usize>, VmError> {
        match self.first_in(range.clone()) {
            Some((found, _)) => Err(VmError::Occupied(virt(found.start.max(range.start)))),
            None => Ok(range),
        }
    }
}
