//! Plans against brute force.

use framewright::paging::{PageSizes, Plan, PlanError};
use framewright::{Bytes, GIB, KIB, MIB, PhysRange, TIB};
use proptest::prelude::*;

const ARCHITECTURES: [PageSizes; 8] = [
    PageSizes::X86_64,
    PageSizes::AARCH64_4K,
    PageSizes::AARCH64_16K,
    PageSizes::AARCH64_64K,
    PageSizes::RISCV_SV32,
    PageSizes::RISCV_SV39,
    PageSizes::RISCV_SV48,
    PageSizes::RISCV_SV57,
];

/// Tries every size at every offset, with no assumption that larger is better.
fn fewest_pages(virt: u64, phys: u64, length: u64, sizes: &[Bytes]) -> u64 {
    let base = sizes.iter().min().unwrap().get();
    let steps = (length / base) as usize;
    let mut fewest = vec![0; steps + 1];
    for step in (0..steps).rev() {
        let offset = step as u64 * base;
        let fits = |size: &u64| {
            (virt + offset).is_multiple_of(*size)
                && (phys + offset).is_multiple_of(*size)
                && offset + size <= length
        };
        let rest = |size: u64| fewest[step + (size / base) as usize];
        fewest[step] = 1 + sizes.iter().map(|s| s.get()).filter(fits).map(rest).min().unwrap();
    }
    fewest[0]
}

fn assert_exact_and_minimal(virt: u64, phys: u64, length: u64, sizes: PageSizes) {
    let plan = Plan::new(virt, PhysRange::at(phys, length), sizes).unwrap();
    let pages: Vec<_> = plan.pages().collect();
    let mut covered = 0;
    for page in &pages {
        assert_eq!((page.virt.get(), page.phys.get()), (virt + covered, phys + covered));
        assert!(sizes.contains(page.size));
        assert_eq!((page.virt.get() | page.phys.get()) % page.size.get(), 0);
        covered += page.size.get();
    }
    assert_eq!(covered, length);
    let sizes: Vec<_> = sizes.iter().collect();
    assert_eq!(pages.len() as u64, fewest_pages(virt, phys, length, &sizes));
    assert_eq!(plan.entries(), pages.len() as u64);
    assert_eq!(plan.base_entries(), length / sizes.last().unwrap().get());
    for size in sizes {
        assert_eq!(plan.count(size), pages.iter().filter(|page| page.size == size).count() as u64);
    }
}

proptest! {
    #![proptest_config(crate::seeded::config(2000))]

    #[test]
    fn plans_are_exact_and_minimal_for_any_set_of_sizes(
        set in 1u64..256,
        start in 0u64..300,
        (distance, shift) in (0u64..8, 0..8),
        length in 0u64..600,
    ) {
        let sizes: Vec<_> = (0..8).filter(|bit| set >> bit & 1 == 1).map(|bit| (1 << bit) * KIB).collect();
        let base = sizes[0].get();
        let (virt, phys) = (start * base, (start + (distance << shift)) * base);
        assert_exact_and_minimal(virt, phys, length * base, PageSizes::new(&sizes).unwrap());
        assert_exact_and_minimal(phys, virt, length * base, PageSizes::new(&sizes).unwrap());
    }

    #[test]
    fn no_address_or_length_makes_a_plan_panic(
        numbers in any::<[u64; 3]>(),
        shifts in [0..64, 0..64, 0..64],
        architecture in 0..ARCHITECTURES.len(),
    ) {
        let [virt, phys, length] = [0, 1, 2].map(|i| numbers[i] << shifts[i]);
        let (sizes, range) = (ARCHITECTURES[architecture], PhysRange::at(phys, length));
        if let Ok(plan) = Plan::new(virt, range, sizes) {
            let covered: u64 = sizes.iter().map(|size| plan.count(size) * size.get()).sum();
            prop_assert_eq!(covered, range.size().get());
            prop_assert_eq!(plan.pages().take(3).count() as u64, plan.entries().min(3));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded::config(48))]

    #[test]
    #[cfg_attr(miri, ignore = "brute force over gigabytes")]
    fn plans_are_exact_and_minimal_on_every_architecture(
        architecture in 0..ARCHITECTURES.len(),
        lead in 0u64..1 << 28,
        distance in prop::sample::select(vec![0, 1 << 16, 1 << 21, 1 << 25, 1 << 30, 1 << 40]),
        length in 0u64..3 << 29,
    ) {
        let sizes = ARCHITECTURES[architecture];
        let whole = |bytes: u64| bytes & !(sizes.base().get() - 1);
        let phys = (1 << 32) - whole(lead);
        assert_exact_and_minimal(phys + distance, phys, whole(length), sizes);
    }
}

#[test]
fn each_architecture_maps_one_page_of_each_of_its_sizes() {
    let expected: [&[Bytes]; 8] = [
        &[GIB, 2 * MIB, 4 * KIB],
        &[GIB, 2 * MIB, 4 * KIB],
        &[32 * MIB, 16 * KIB],
        &[512 * MIB, 64 * KIB],
        &[4 * MIB, 4 * KIB],
        &[GIB, 2 * MIB, 4 * KIB],
        &[512 * GIB, GIB, 2 * MIB, 4 * KIB],
        &[256 * TIB, 512 * GIB, GIB, 2 * MIB, 4 * KIB],
    ];
    for (sizes, expected) in ARCHITECTURES.into_iter().zip(expected) {
        let length: u64 = expected.iter().map(|size| size.get()).sum();
        let plan = Plan::new(0, PhysRange::at(0, length), sizes).unwrap();
        assert_eq!(plan.pages().map(|page| page.size).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_plan_reports_its_entries_beside_those_of_base_pages() {
    let report = |length| Plan::new(0, PhysRange::at(GIB, length), PageSizes::X86_64).unwrap();
    assert_eq!(
        report(GIB + 6 * MIB + 12 * KIB).to_string(),
        "7 TLB entries (1 x 1 GiB, 3 x 2 MiB, 3 x 4 KiB); 263683 with 4 KiB pages only"
    );
    assert_eq!(report(2 * MIB).to_string(), "1 TLB entry (1 x 2 MiB); 512 with 4 KiB pages only");
    assert_eq!(report(Bytes::new(0)).to_string(), "0 TLB entries");
}

#[test]
fn a_plan_may_end_at_the_top_of_the_address_space_but_not_pass_it() {
    let top = 0u64.wrapping_sub(GIB.get());
    let plan = Plan::new(top, PhysRange::at(0, GIB), PageSizes::X86_64).unwrap();
    assert_eq!(plan.pages().map(|page| page.virt.get()).collect::<Vec<_>>(), [top]);
    let past = Plan::new(top, PhysRange::at(0, GIB + 4 * KIB), PageSizes::X86_64);
    assert_eq!(past, Err(PlanError::Wraps));
}

#[test]
fn unaligned_ranges_are_refused_with_the_size_they_need() {
    for (virt, phys, length) in [(4096, 0, 16384), (0, 4096, 16384), (0, 0, 4096)] {
        let error = Plan::new(virt, PhysRange::at(phys, length), PageSizes::AARCH64_16K);
        assert!(matches!(error, Err(PlanError::Unaligned { base, .. }) if base == 16 * KIB));
        assert!(error.unwrap_err().to_string().contains("16 KiB"));
    }
}

#[test]
fn a_set_of_sizes_holds_only_powers_of_two_and_is_never_empty() {
    assert_eq!(PageSizes::new(&[]), None);
    assert_eq!(PageSizes::new(&[4 * KIB, 12 * KIB]), None);
    assert_eq!(PageSizes::new(&[Bytes::new(0)]), None);
    assert_eq!(Some(PageSizes::X86_64.up_to(GIB - KIB)), PageSizes::new(&[2 * MIB, 4 * KIB]));
    assert_eq!(Some(PageSizes::X86_64.up_to(Bytes::new(0))), PageSizes::new(&[4 * KIB]));
    assert!(!PageSizes::X86_64.contains(2 * MIB + 4 * KIB));
}
