//! Misuse that must not compile.
//!
//! Only a nightly rustdoc checks error codes. So each misuse has a twin that compiles, which shows
//! that it fails for the reason meant.

macro_rules! misuses {
    ($($name:ident: $code:literal, $wrong:literal, $right:literal;)*) => {$(
        #[doc = misuses!(@example concat!("compile_fail,", $code), $wrong)]
        #[doc = misuses!(@example "no_run", $right)]
        mod $name {}
    )*};
    (@example $attributes:expr, $body:literal) => {
        concat!(
            "```", $attributes, "\n#![deny(unused_must_use)]\nuse {fabric_async::*, std::rc::Rc};\n",
            "async fn f(domain: Domain, c: Connection, request: Request, mut bytes: Vec<u8>) {\n",
            $body, "\n}\n```",
        )
    };
}

misuses! {
    touching_a_buffer_in_flight: "E0382",
        "let send = c.send(bytes); bytes.clear();",
        "bytes = c.send(bytes).await.unwrap(); bytes.clear();";
    reading_a_buffer_that_is_posted: "E0382",
        "let receive = c.recv_into(bytes); bytes.len();",
        "bytes.len(); let receive = c.recv_into(bytes);";
    lending_a_borrowed_slice: "E0597",
        "let _ = c.send(&bytes[..]).await;",
        "let _ = c.send_slice(&bytes[..]).await;";
    receiving_into_shared_bytes: "E0277",
        "let _ = c.recv_into(bytes::Bytes::from(bytes));",
        "let _ = c.send(bytes::Bytes::from(bytes));";
    never_awaiting_a_send: "",
        "c.send(bytes);",
        "let _ = c.send(bytes).await;";
    answering_a_request_twice: "E0382",
        "let _ = request.accept(); let _ = request.reject(&[]);",
        "let _ = request.reject(&[]);";
    spawning_what_is_not_send: "E0277",
        "domain.spawn(std::future::ready(Rc::new(1)));",
        "domain.spawn(std::future::ready(Box::new(1)));";
    smuggling_into_a_local_task: "E0277",
        "let one = Rc::new(1); domain.spawn_with(move || async move { *one });",
        "domain.spawn_with(|| { let one = Rc::new(1); async move { *one } });";
    smuggling_out_of_a_local_task: "E0277",
        "domain.spawn_with(|| async { Rc::new(1) });",
        "domain.spawn_with(|| async { *Rc::new(1) });";
    spawning_a_borrow: "E0373",
        "domain.spawn(async { bytes.len() });",
        "domain.spawn(async move { bytes.len() });";
    using_raw_objects_without_unsafe: "E0133",
        "let _ = domain.with_raw(|_| ());",
        "let _ = unsafe { domain.with_raw(|_| ()) };";
    making_a_buffer_type_of_ones_own: "E0277",
        "struct Own; impl Source for Own {}",
        "fn any(_: impl Source) {} any(bytes);";
}
