//! hyper's client against hyper's server and axum, on each transport. The tour has rustls.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::post;
use bytes::Bytes;
use fabric_async::net::{FabricConnector, FabricListener, Link};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, Version};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::process::in_time;
use crate::transports::{TRANSPORTS, builder, pattern};

/// The header in which a server gives the id and the peer's address of the link that it saw.
const SEEN: &str = "x-seen";

fn describe(id: u64, client: SocketAddr) -> String {
    format!("{id} {client}")
}

async fn listen() -> (FabricListener, SocketAddr) {
    let listener = in_time(FabricListener::bind("127.0.0.1:0")).await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn assert_echoes(address: SocketAddr, version: Version) {
    for transport in TRANSPORTS {
        let client = Client::builder(TokioExecutor::new())
            .http2_only(version == Version::HTTP_2)
            .build(FabricConnector::from(builder(transport)));
        for body in [0, 100, 2 << 20].map(|len| pattern(0, len)) {
            let request = Request::post(format!("http://{address}/")).body(Full::new(body.clone()));
            let response = in_time(client.request(request.unwrap())).await.unwrap();
            assert_eq!(response.version(), version);

            let link = response.extensions().get::<Link>().unwrap();
            assert_eq!(link.transport().to_string(), transport);
            assert_eq!(
                response.headers()[SEEN],
                describe(link.id(), link.local_addr())
            );
            let echoed = in_time(response.collect()).await.unwrap().to_bytes();
            assert!(echoed == body, "the body differs on {transport}");
        }
    }
}

async fn serve_with_hyper(listener: FabricListener, version: Version) {
    loop {
        let (stream, client) = listener.accept().await.unwrap();
        let seen = describe(stream.link().id(), client);
        let service = service_fn(move |request: Request<Incoming>| {
            let response = Response::builder().header(SEEN, &seen);
            async {
                let body = request.collect().await.unwrap().to_bytes();
                Ok::<_, Infallible>(response.body(Full::new(body)).unwrap())
            }
        });
        let stream = TokioIo::new(stream);
        if version == Version::HTTP_2 {
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service),
            );
        } else {
            tokio::spawn(http1::Builder::new().serve_connection(stream, service));
        }
    }
}

#[tokio::test]
async fn hyper_speaks_both_versions_of_http() {
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let (listener, address) = listen().await;
        tokio::spawn(serve_with_hyper(listener, version));
        assert_echoes(address, version).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_axum_handler_gets_the_link() {
    let echo = async |ConnectInfo(link): ConnectInfo<Link>, body: Bytes| {
        ([(SEEN, describe(link.id(), link.peer_addr()))], body)
    };
    let routes = Router::new().route("/", post(echo));
    let (listener, address) = listen().await;
    let service = routes.into_make_service_with_connect_info::<Link>();
    tokio::spawn(axum::serve(listener, service).into_future());
    assert_echoes(address, Version::HTTP_11).await;
}
