//! For the build scripts of the programs that have C code in them.

/// Whether the package has asked for picolibc in place of newlib-nano.
pub fn is_picolibc() -> bool {
    std::env::var_os("CARGO_FEATURE_PICOLIBC").is_some()
}

/// A C compiler for that library, with warnings as errors.
pub fn compiler() -> cc::Build {
    let mut build = cc::Build::new();
    build.flag(if is_picolibc() { "--specs=picolibc.specs" } else { "--specs=nano.specs" });
    build.warnings_into_errors(true);
    build
}

/// Links the program with that library, for the micro:bit's memory.
pub fn link(has_defmt: bool) {
    // The compiler prints how it would link. Picolibc's folder is known only from that.
    let plan = compiler().get_compiler().to_command().args(["-###", "-lc"]).output();
    let plan = String::from_utf8(plan.expect("the compiler runs").stderr).expect("it is text");
    for folder in
        plan.split_whitespace().filter_map(|word| word.trim_matches('"').strip_prefix("-L"))
    {
        println!("cargo::rustc-link-search={folder}");
    }
    let libraries: &[_] = if is_picolibc() { &["c", "gcc"] } else { &["c_nano", "nosys", "gcc"] };
    for library in libraries {
        println!("cargo::rustc-link-arg=-l{library}");
    }

    println!("cargo::rerun-if-changed=../microbit/memory.x");
    println!("cargo::rustc-link-search={}/../microbit", env!("CARGO_MANIFEST_DIR"));
    for argument in ["--nmagic", "-Tlink.x"].into_iter().chain(has_defmt.then_some("-Tdefmt.x")) {
        println!("cargo::rustc-link-arg={argument}");
    }
}
