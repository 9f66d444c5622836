#![no_main]

fabric_fuzz::target!(fabric_async::fuzzing::stream);
