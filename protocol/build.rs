//! Generates the gRPC clients and servers for the calls whose messages are in `src/`.

use tonic_build::manual::{Builder, Method, MethodBuilder, Service};

fn call(route: &str, input: &str, output: &str) -> MethodBuilder {
    Method::builder()
        .name(route.to_lowercase())
        .route_name(route)
        .input_type(format!("crate::{input}"))
        .output_type(format!("crate::{output}"))
        .codec_path("crate::codec::Json")
}

fn main() {
    let service = |name| Service::builder().package("pbs").name(name);
    let commands = service("Commands")
        .method(call("Submit", "Submit", "Answer<pbs_syntax::JobId>").build())
        .method(call("Cancel", "Cancel", "Refusals").build())
        .method(call("Control", "Control", "Refusals").build())
        .method(call("Configure", "Configure", "Answer<crate::Configured>").build())
        .method(call("Server", "Everything", "Answer<crate::ServerView>").build())
        .method(call("Page", "PageRequest", "Answer<crate::Page>").build())
        .method(call("Records", "RecordQuery", "Answer<crate::Record>").server_streaming().build())
        .method(call("Jobs", "JobQuery", "Answer<Box<crate::JobView>>").server_streaming().build())
        .method(call("Queues", "Everything", "Answer<crate::QueueView>").server_streaming().build())
        .method(call("Nodes", "Everything", "Answer<crate::NodeView>").server_streaming().build())
        .method(
            call("Reservations", "Everything", "Answer<crate::ReservationView>")
                .server_streaming()
                .build(),
        )
        .method(call("Terminal", "TerminalCall", "Answer<crate::OutputChunk>").build())
        .method(call("Output", "OutputQuery", "Answer<crate::OutputChunk>").build());
    let agents = service("Agents")
        .method(call("Transfer", "Transfer", "Refusals").build())
        .method(call("Account", "RecordBatch", "Refusals").build())
        .method(call("Attach", "Report", "Order").client_streaming().server_streaming().build());
    Builder::new().compile(&[commands.build(), agents.build()]);
}
