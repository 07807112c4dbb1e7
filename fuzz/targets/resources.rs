//! A resource list, as a request and as a queue's limits.

#![no_main]

use pbs_syntax::{Request, ResourceList};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let list = ResourceList::from(text);
    list.keys().for_each(|name| drop(list.shown(name)));
    let _ = list.check_as_bounds();
    if let Ok(request) = Request::parse(&list, &mut Vec::new()) {
        assert!(request.node_count() > 0, "the request is for nothing");
        let _ = request.check_bounds(&list, (&list, &list), "queue");
    }
});
