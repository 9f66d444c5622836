#![no_main]

fabric_fuzz::target!(fabric_local::fuzzing::link);
