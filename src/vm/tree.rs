//! Disjoint ranges of addresses in an AVL tree that finds a gap between them in logarithmic time.
//!
//! Each node knows the extent of its subtree and the widest gap inside it, so a search enters only a
//! subtree that has room. The tree allocates nothing: the caller lends it the nodes.
#![forbid(unsafe_code)]

use core::iter;
use core::ops::Range;

#[cfg(all(test, not(loom)))]
mod tests;

type Link<V> = Option<&'static mut Node<V>>;

pub(super) struct Node<V: 'static> {
    pub(super) range: Range<usize>,
    pub(super) value: V,
    /// The lower subtree, then the higher.
    children: [Link<V>; 2],
    height: u8,
    /// From the first address of the subtree to its last.
    extent: Range<usize>,
    /// The widest gap between two ranges of the subtree.
    widest: usize,
}

impl<V> Node<V> {
    pub(super) const fn new(value: V) -> Self {
        Self { range: 0..0, value, children: [None, None], height: 1, extent: 0..0, widest: 0 }
    }

    fn child_height(&self, side: usize) -> u8 {
        self.children[side].as_ref().map_or(0, |child| child.height)
    }

    /// The child that `address` would be under; `None` if it is in this node's own range.
    fn side_of(&self, address: usize) -> Option<usize> {
        (!self.range.contains(&address)).then_some(usize::from(address >= self.range.end))
    }

    /// Recomputes what this node knows about its subtree from its children.
    fn refresh(&mut self) {
        self.height = 1 + self.child_height(0).max(self.child_height(1));
        (self.extent, self.widest) = (self.range.clone(), 0);
        if let Some(lower) = &self.children[0] {
            self.extent.start = lower.extent.start;
            self.widest = lower.widest.max(self.range.start - lower.extent.end);
        }
        if let Some(higher) = &self.children[1] {
            self.extent.end = higher.extent.end;
            self.widest = self.widest.max(higher.widest).max(higher.extent.start - self.range.end);
        }
    }

    /// Lifts the child on `side` into this node's place.
    fn rotate(&'static mut self, side: usize) -> &'static mut Self {
        let Some(child) = self.children[side].take() else { return self };
        self.children[side] = child.children[1 - side].take();
        self.refresh();
        child.children[1 - side] = Some(self);
        child.refresh();
        child
    }

    /// Restores the balance after one child's height has changed by one.
    fn rebalance(&'static mut self) -> &'static mut Self {
        self.refresh();
        let heights = [self.child_height(0), self.child_height(1)];
        if heights[0].abs_diff(heights[1]) < 2 {
            return self;
        }
        let side = usize::from(heights[1] > heights[0]);
        self.children[side] = self.children[side].take().map(|child| {
            let leans_inward = child.child_height(1 - side) > child.child_height(side);
            if leans_inward { child.rotate(1 - side) } else { child }
        });
        self.rotate(side)
    }

    fn insert_into(&'static mut self, tree: Link<V>) -> &'static mut Self {
        let Some(root) = tree else {
            self.refresh();
            return self;
        };
        let side = usize::from(self.range.start >= root.range.end);
        root.children[side] = Some(self.insert_into(root.children[side].take()));
        root.rebalance()
    }

    /// Returns the rest of the subtree, and its lowest node.
    fn remove_lowest(&'static mut self) -> (Link<V>, &'static mut Self) {
        let Some(lower) = self.children[0].take() else { return (self.children[1].take(), self) };
        let (rest, lowest) = lower.remove_lowest();
        self.children[0] = rest;
        (Some(self.rebalance()), lowest)
    }

    /// Returns the rest of the subtree, and the node that holds `address`.
    fn remove(tree: Link<V>, address: usize) -> (Link<V>, Link<V>) {
        let Some(root) = tree else { return (None, None) };
        if let Some(side) = root.side_of(address) {
            let (rest, removed) = Self::remove(root.children[side].take(), address);
            root.children[side] = rest;
            return (Some(root.rebalance()), removed);
        }
        let [lower, higher] = core::mem::take(&mut root.children);
        let Some(higher) = higher else { return (lower, Some(root)) };
        let (higher, successor) = higher.remove_lowest();
        successor.children = [lower, higher];
        (Some(successor.rebalance()), Some(root))
    }
}

/// Every method takes time logarithmic in the number of ranges.
pub(super) struct RangeTree<V: 'static> {
    bounds: Range<usize>,
    root: Link<V>,
    count: usize,
}

impl<V> RangeTree<V> {
    pub(super) const fn new(bounds: Range<usize>) -> Self {
        Self { bounds, root: None, count: 0 }
    }

    pub(super) const fn count(&self) -> usize {
        self.count
    }

    pub(super) fn bounds(&self) -> Range<usize> {
        self.bounds.clone()
    }

    /// The node's range is not empty, and lies in a gap.
    pub(super) fn insert(&mut self, node: &'static mut Node<V>) {
        debug_assert!(!node.range.is_empty());
        debug_assert!(self.bounds.start <= node.range.start && node.range.end <= self.bounds.end);
        self.root = Some(node.insert_into(self.root.take()));
        self.count += 1;
    }

    /// Takes out the node whose range holds `address`.
    pub(super) fn remove(&mut self, address: usize) -> Option<&'static mut Node<V>> {
        let (rest, removed) = Node::remove(self.root.take(), address);
        self.root = rest;
        self.count -= usize::from(removed.is_some());
        removed
    }

    /// The range that holds `address`, and its value.
    #[inline]
    pub(super) fn get(&mut self, address: usize) -> Option<(Range<usize>, &mut V)> {
        let mut node = self.root.as_deref_mut()?;
        while let Some(side) = node.side_of(address) {
            node = node.children[side].as_deref_mut()?;
        }
        Some((node.range.clone(), &mut node.value))
    }

    /// The lowest range that has an address in `within`, and its value.
    pub(super) fn first_in(&self, within: Range<usize>) -> Option<(Range<usize>, &V)> {
        let (mut found, mut next) = (None, self.root.as_deref());
        while let Some(node) = next {
            let is_above = node.range.end > within.start;
            found = is_above.then_some(node).or(found);
            next = node.children[usize::from(!is_above)].as_deref();
        }
        let node = found.filter(|it| it.range.start.max(within.start) < within.end)?;
        Some((node.range.clone(), &node.value))
    }

    /// Each such range, from the lowest. Each step takes logarithmic time.
    pub(super) fn all_in(
        &self,
        mut within: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &V)> {
        iter::from_fn(move || self.first_in(within.clone()).inspect(|it| within.start = it.0.end))
    }

    /// From the first address that is taken to the last.
    pub(super) fn extent(&self) -> Option<Range<usize>> {
        self.root.as_ref().map(|root| root.extent.clone())
    }

    /// The gap that holds `address`; `None` if that is taken.
    pub(super) fn gap_at(&self, address: usize) -> Option<Range<usize>> {
        let (mut gap, mut next) = (self.bounds.clone(), self.root.as_deref());
        while let Some(node) = next {
            let side = node.side_of(address)?;
            match side {
                0 => gap.end = node.range.start,
                _ => gap.start = node.range.end,
            }
            next = node.children[side].as_deref();
        }
        gap.contains(&address).then_some(gap)
    }

    /// The start of the lowest gap of at least `size` bytes, which is not zero.
    pub(super) fn first_gap(&self, size: usize) -> Option<usize> {
        self.outermost_gap(size, 0).map(|gap| gap.start)
    }

    /// The end of the highest such gap.
    pub(super) fn last_gap(&self, size: usize) -> Option<usize> {
        self.outermost_gap(size, 1).map(|gap| gap.end)
    }

    fn outermost_gap(&self, size: usize, preferred: usize) -> Option<Range<usize>> {
        let (mut within, mut next) = (self.bounds.clone(), self.root.as_deref());
        while let Some(node) = next {
            let sides = [within.start..node.range.start, node.range.end..within.end];
            let has_room =
                Self::widest_in(node.children[preferred].as_deref(), &sides[preferred]) >= size;
            let side = if has_room { preferred } else { 1 - preferred };
            (within, next) = (sides[side].clone(), node.children[side].as_deref());
        }
        (within.len() >= size).then_some(within)
    }

    pub(super) fn widest_gap(&self) -> usize {
        Self::widest_in(self.root.as_deref(), &self.bounds)
    }

    /// The widest gap in `within`, which holds the ranges of `tree` and no others.
    fn widest_in(tree: Option<&Node<V>>, within: &Range<usize>) -> usize {
        tree.map_or(within.len(), |node| {
            node.widest.max(node.extent.start - within.start).max(within.end - node.extent.end)
        })
    }
}
