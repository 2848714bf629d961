//! Every guest test of the kernels. A scenario's code is the function of the same name in
//! `qemu/kernels/scenarios`, unless its row names another kernel.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::case::{Boot, Case, case};
use super::guest::Platform::{self, AArch64, I686, I686Pae, Multiboot2, RiscV64, Uefi, X86_64};
use super::guest::{GIB, Guest, MIB};
use super::{Kernel, checks};

const X86: &[Platform] = &[X86_64];
const DEVICE_TREE: &[Platform] = &[AArch64, RiscV64];
const WIDE: &[Platform] = &[X86_64, AArch64, RiscV64];
const NARROW: &[Platform] = &[I686, I686Pae];
const ARCHITECTURES: &[Platform] = &[X86_64, I686, AArch64, RiscV64];
const PAGE_TABLES: &[Platform] = &[X86_64, I686, I686Pae, AArch64, RiscV64];
const EVERYWHERE: &[Platform] = &[X86_64, I686, AArch64, RiscV64, Uefi, Multiboot2];

fn each(platforms: &[Platform], scenarios: &[&'static str]) -> impl Iterator<Item = Case> {
    scenarios.iter().map(|scenario| case(platforms, scenario))
}

/// The kernel's scenarios for this platform are exactly those that the catalogue runs on it.
fn lists_the_catalogue(guest: &Guest, boot: Boot) -> Result<()> {
    let log = boot(guest)?;
    let compiled: BTreeSet<_> = log.lines().filter_map(|it| it.strip_prefix("scenario ")).collect();
    let cases = || cases().filter(|case| case.kernel == Kernel::Scenarios);
    let run: BTreeSet<_> = cases().map(|case| case.scenario).collect();
    let unused: Vec<_> = compiled.difference(&run).collect();
    ensure!(unused.is_empty(), "no test runs {unused:?}");
    let mut here = cases().filter(|case| case.runs_on(guest.platform)).map(|case| case.scenario);
    let absent = here.find(|&it| !compiled.contains(it) && it != "runner_knows_every_scenario");
    ensure!(absent.is_none(), "the kernel lacks {absent:?}");
    Ok(())
}

/// `scenario` on both x86 chipsets with `ram`.
fn on_both_chipsets(scenario: &'static str, ram: u64) -> [Case; 2] {
    let size = if ram < GIB { format!("{}m", ram / MIB) } else { format!("{}g", ram / GIB) };
    [("pc", false), ("q35", true)].map(|(chipset, q35)| {
        let case = case(X86, scenario).suffix(&format!("on_{chipset}_{size}"));
        case.ram(ram).with(|guest| guest.q35 = q35)
    })
}

fn runner() -> Vec<Case> {
    vec![
        case(X86, "runner_fails_a_hang").driven_by(checks::is_called_a_hang).slow(),
        case(X86, "runner_fails_a_triple_fault")
            .driven_by(|guest, boot| checks::fails_with(boot(guest), "triple fault")),
        case(ARCHITECTURES, "runner_fails_a_silent_exit")
            .driven_by(|guest, boot| checks::fails_with(boot(guest), "exited silently")),
        case(ARCHITECTURES, "runner_fails_a_panic")
            .driven_by(|guest, boot| checks::fails_with(boot(guest), "the kernel panicked")),
        case(ARCHITECTURES, "runner_fails_a_leak").driven_by(checks::fails_only_the_leak),
        case(ARCHITECTURES, "runner_starts_each_scenario_afresh")
            .cpus(2)
            .driven_by(checks::runs_thrice_in_one_boot),
        case(ARCHITECTURES, "runner_knows_every_scenario").driven_by(lists_the_catalogue),
    ]
}

fn frames() -> Vec<Case> {
    let mut cases = vec![
        case(EVERYWHERE, "frames_survive_churn"),
        case(&[I686Pae, AArch64, RiscV64, Uefi, Multiboot2], "frames_cover_the_ram").ram(6 * GIB),
        case(&[I686, AArch64, RiscV64], "frames_can_all_be_taken_and_merge_again").ram(32 * MIB),
        case(&[I686Pae, AArch64, RiscV64], "frames_serve_every_2m_and_1g_run").ram(6 * GIB),
        case(WIDE, "frames_above_the_mapped_ceiling_stay_untouched").ram(128 * GIB),
        case(X86, "frames_back_pages_of_an_offset_page_table").ram(6 * GIB),
        case(X86, "page_tables_do_not_leak_in_1024_rounds"),
        case(DEVICE_TREE, "dma_reaches_a_virtio_block_device")
            .ram(6 * GIB)
            .driven_by(checks::complements_a_disk),
    ];
    for ram in [32 * MIB, 6 * GIB, 128 * GIB] {
        cases.extend(on_both_chipsets("frames_cover_the_ram", ram));
        cases.extend(match ram {
            ..GIB => on_both_chipsets("frames_can_all_be_taken_and_merge_again", ram),
            _ => on_both_chipsets("frames_serve_every_2m_and_1g_run", ram),
        });
    }
    cases.extend(each(
        ARCHITECTURES,
        &[
            "frames_are_added_after_the_start",
            "frames_are_claimed_split_and_merged",
            "frames_are_shared_until_the_last_release",
            "frames_come_in_whole_batches_or_not_at_all",
            "frames_for_dma_are_zeroed_low_and_within_a_boundary",
            "frames_keep_their_metadata_where_they_are_told",
            "frames_of_a_run_are_freed_page_by_page",
            "frames_refuse_bad_frees",
        ],
    ));
    cases
}

fn heap() -> Vec<Case> {
    let mut cases = vec![
        case(EVERYWHERE, "heap_serves_the_alloc_collections"),
        case(&[X86_64, I686], "heap_never_takes_frame_0_for_null").ram(32 * MIB),
        case(ARCHITECTURES, "heap_recovers_fully_from_exhaustion").ram(32 * MIB),
    ];
    cases.extend(each(
        ARCHITECTURES,
        &[
            "heap_works_before_init",
            "heap_serves_allocator_api2_and_hashbrown",
            "heap_survives_churn",
            "heap_serves_odd_layouts_and_refuses_huge_ones",
            "heap_zeroes_memory_that_was_dirty",
            "heap_resizes_in_place_when_it_can",
            "heap_serves_c_code",
            "heap_figures_add_up",
            "heap_refuses_bad_frees",
            "cache_drops_its_objects_and_gives_a_refused_one_back",
            "cache_takes_any_size_and_alignment",
            "cache_builds_an_object_larger_than_the_stack",
            "sweep_collects_cycles_from_conservative_roots",
            "sweep_spares_what_is_born_meanwhile",
        ],
    ));
    cases
}

fn huge_pages() -> Vec<Case> {
    let mut cases = vec![
        case(WIDE, "huge_pages_are_mapped_from_a_plan").ram(8 * GIB),
        case(ARCHITECTURES, "huge_reserve_outlasts_small_requests"),
        case(X86, "huge_range_takes_1g_2m_and_4k_pages").ram(6 * GIB),
        case(X86, "huge_range_falls_back_on_a_cpu_without_1g_pages")
            .ram(3 * GIB)
            .qemu(&["-cpu", "max,pdpe1gb=off"]),
        case(X86, "huge_page_is_split_to_free_or_protect_4k_of_it").ram(6 * GIB),
    ];
    cases.extend(each(
        X86,
        &[
            "huge_range_takes_smaller_pages_only_if_allowed",
            "huge_range_that_fails_half_way_leaves_nothing_behind",
            "huge_access_after_unmapping_faults",
            "huge_page_stays_out_of_the_pool_until_the_flush",
            "huge_page_is_won_back_by_compacting_live_pages",
        ],
    ));
    cases
}

fn cpus_and_nodes() -> Vec<Case> {
    let three_nodes =
        |platform| case(&[platform], "numa_falls_back_to_the_nearest_node").ram(96 * MIB).nodes(3);
    let portable = &[
        "smp_cpu_ids_may_be_sparse_and_large",
        "smp_an_offline_cpu_is_drained",
        "smp_no_request_fails_while_another_cpu_caches_frames",
        "smp_the_last_holder_frees_a_shared_frame",
        "smp_start_with_the_mmu_off_then_rebase_and_promote",
    ];
    let shootdowns = &[
        "smp_shootdown_reaches_every_cpu",
        "smp_shootdown_holds_the_frame_until_the_slowest_cpu_has_flushed",
        "smp_shootdowns_from_all_cpus_at_once_do_not_deadlock",
    ];
    let mut cases = vec![
        case(ARCHITECTURES, "timer_handler_allocates_while_the_main_loop_does").exact_interrupts(),
        // QEMU takes far longer to deliver an interrupt than the guest does to handle it.
        case(X86, "timer_handler_allocates_in_a_million_interrupts")
            .exact_interrupts()
            .with(|guest| guest.time_limit *= 5)
            .slow(),
        case(ARCHITECTURES, "interrupts_are_left_as_they_were").exact_interrupts(),
        case(DEVICE_TREE, "numa_each_cpu_gets_local_memory_first").ram(128 * MIB).nodes(2),
        case(DEVICE_TREE, "numa_falls_back_unless_the_node_was_demanded").nodes(2),
        three_nodes(AArch64),
        // QEMU 7.2 aborts while wiring the usual interrupt controller to three nodes.
        three_nodes(RiscV64).qemu(&["-machine", "aia=aplic"]),
        case(EVERYWHERE, "smp_blocks_pass_between_cpus").cpus(4),
    ];
    cases.extend(
        each(ARCHITECTURES, portable)
            .chain(each(&[X86_64, I686, I686Pae], shootdowns))
            .map(|it| it.cpus(4)),
    );
    cases
}

fn virtual_memory() -> Vec<Case> {
    let alone = &[
        "vmalloc_serves_a_third_of_ram_with_every_second_frame_held",
        "vmalloc_grows_and_shrinks_without_a_copy",
        "vmalloc_gives_every_frame_back_whichever_allocation_fails",
        "vmalloc_maps_frames_that_are_held",
        "vmalloc_backs_the_heap_when_no_run_is_left",
        "stack_overflow_faults_and_is_named",
        "stack_frame_of_48_kib_does_not_step_over_the_guard",
        "stack_gives_every_frame_back_whichever_allocation_fails",
        "dma_memory_is_uncached_in_the_direct_map_until_it_is_freed",
        "mmio_reads_a_device_register",
        "frame_data_has_an_entry_for_every_frame",
        "frame_data_gives_every_frame_back_whichever_allocation_fails",
    ];
    let together = &[
        "vmalloc_faults_on_another_cpu_after_the_shootdown",
        "vmalloc_survives_churn_on_every_cpu",
        "vmalloc_code_runs_on_every_cpu_and_cannot_be_written",
        "stack_comes_from_the_cache_of_its_cpu",
        "frame_data_is_shared_by_all_cpus",
    ];
    let large = [
        case(WIDE, "vmalloc_takes_1g_2m_and_4k_pages"),
        case(ARCHITECTURES, "frame_data_skips_holes_and_covers_added_ram"),
    ];
    each(PAGE_TABLES, alone)
        .chain(each(PAGE_TABLES, together).map(|it| it.cpus(2)))
        .chain(large.map(|it| it.ram(6 * GIB)))
        .chain([case(WIDE, "mmio_gives_every_frame_back_whichever_allocation_fails")])
        .chain([case(ARCHITECTURES, "vmalloc_comes_back_by_itself_on_four_cpus_that_never_block")
            .ram(32 * MIB)
            .cpus(4)])
        .chain([case(&[X86_64, AArch64], "mmio_framebuffer_leaves_no_alias_of_another_type")])
        .chain([case(DEVICE_TREE, "vmalloc_works_with_three_levels_of_tables")])
        .chain([case(&[RiscV64], "vmalloc_works_on_firmware_without_the_remote_fence")])
        .collect()
}

fn processes() -> Vec<Case> {
    let alone = &[
        "process_forks_and_exits_for_many_times_the_ram",
        "process_does_not_see_what_another_writes_unless_they_share",
        "process_is_refused_what_its_areas_do_not_allow",
        "process_gives_every_frame_back_whichever_allocation_fails",
        "process_gets_no_byte_of_an_earlier_owner",
    ];
    let together = &[
        "process_thread_on_another_cpu_faults_after_an_unmap",
        "process_huge_page_is_split_under_a_running_thread",
        "process_keeps_running_while_its_pages_are_compacted",
    ];
    let high = &[
        "vmalloc_and_stacks_take_high_frames_and_the_heap_low_ones",
        "process_pages_are_zeroed_and_copied_in_high_frames",
        "process_gives_every_frame_back_whichever_allocation_fails",
    ];
    let high = each(NARROW, high).chain(each(&[I686Pae], together));
    each(PAGE_TABLES, alone)
        .chain([case(&[I686Pae], "process_top_level_entries_never_change_under_pae")])
        .map(|it| it.ram(32 * MIB))
        .chain(each(PAGE_TABLES, together).map(|it| it.cpus(2)))
        .chain(high.map(|it| it.suffix("on_6g").ram(6 * GIB).cpus(2)))
        .collect()
}

fn loaders() -> Vec<Case> {
    vec![
        case(&[Uefi, Multiboot2], "loader_memory_is_kept_until_it_is_reclaimed"),
        case(DEVICE_TREE, "loader_edits_to_the_device_tree_hide_nothing"),
        // QEMU passes no ramdisk to an ELF kernel on AArch64, and UEFI has no such thing.
        case(
            &[X86_64, I686, RiscV64, Multiboot2],
            "loader_ramdisk_survives_all_ram_being_overwritten",
        )
        .driven_by(checks::with_a_ramdisk),
    ]
}

fn pressure() -> Vec<Case> {
    let mut cases = vec![case(ARCHITECTURES, "pressure_idle_caches_decay_to_nothing").cpus(2)];
    cases.extend(each(
        ARCHITECTURES,
        &[
            "pressure_a_page_cache_gives_way_to_the_heap_and_to_huge_pages",
            "pressure_a_handler_gets_a_critical_frame_when_nothing_else_is_left",
            "pressure_a_reclaimer_that_allocates_does_not_deadlock",
            "pressure_no_reclaimer_runs_with_interrupts_masked",
            "pressure_a_huge_request_fails_cleanly_under_the_page_table_lock",
            "pressure_the_watermark_and_out_of_memory_hooks_get_the_figures",
            "pressure_idle_blocks_are_purged_and_restored_before_use",
            "pressure_idle_zeroing_leaves_zeroed_requests_correct",
            "pressure_stress_modes_fail_and_reclaim_as_asked",
        ],
    ));
    cases
}

fn debugging() -> Vec<Case> {
    let planted = &[
        "debug_names_one_byte_before_or_after_a_block",
        "debug_names_a_late_write_and_a_late_second_free",
        "debug_names_bugs_in_caches_and_frames",
        "debug_names_the_largest_leak_first",
        "debug_names_the_instruction_that_hits_a_guard_page",
    ];
    let planted = each(ARCHITECTURES, planted)
        .map(|it| it.driven_by(|guest, boot| crate::sites::check(&boot(guest)?, "by task 7")));
    let walk = case(PAGE_TABLES, "debug_walk_stops_at_the_end_of_a_stack");
    planted.chain([walk]).map(|it| it.kernel(Kernel::Debug)).collect()
}

fn other_kernels() -> Vec<Case> {
    let small_stack = |scenario| case(X86, scenario).kernel(Kernel::SmallStack);
    let diagnostics = |scenario| case(X86, scenario).kernel(Kernel::Diagnostics);
    let demo = |platforms| {
        let demo = case(platforms, "demo_shows_the_map_and_allocations").kernel(Kernel::Demo);
        demo.driven_by(checks::shows_the_demo)
    };
    vec![
        small_stack("small_stack_starts_the_shared_form"),
        small_stack("small_stack_starts_a_single_owner_and_promotes_it"),
        small_stack("small_stack_overflow_is_noticed")
            .driven_by(|guest, boot| checks::fails_with(boot(guest), "triple fault")),
        diagnostics("leak_is_the_top_line_of_the_report").driven_by(checks::names_the_leak_first),
        diagnostics("leak_is_found_by_sampling_when_the_table_is_too_small")
            .driven_by(checks::names_the_leak_first),
        diagnostics("heap_reports_a_write_after_free"),
        demo(&[X86_64, AArch64, RiscV64, Uefi, Multiboot2]).ram(4 * GIB).cpus(2),
        demo(ARCHITECTURES).suffix("in_32m").ram(32 * MIB),
    ]
}

pub(super) fn cases() -> impl Iterator<Item = Case> {
    [
        runner,
        frames,
        heap,
        huge_pages,
        virtual_memory,
        processes,
        cpus_and_nodes,
        loaders,
        pressure,
        debugging,
        other_kernels,
    ]
    .into_iter()
    .flat_map(|group| group())
}
