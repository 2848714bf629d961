#![no_std]
#![no_main]

measure::footprint!(measure::Nothing);
