//! Services: streams, channels, and the frameworks that run on them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::ConnectInfo;
use fabric_async::net::{Channel, FabricConnector, FabricListener, FabricStream, Link, Transport};
use fabric_async::{Access, RemoteRegion};
use fabric_example_proto::echo::Payload;
use fabric_example_proto::echo::echo_client::EchoClient;
use fabric_example_proto::echo::echo_server::{Echo, EchoServer};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

pub(crate) async fn streams() -> Result<()> {
    // ANCHOR: streams
    let listener = FabricListener::bind("127.0.0.1:0").await?; // Was TcpListener.
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _client)) = listener.accept().await {
            let (mut reader, mut writer) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
        }
    });

    let mut stream = FabricStream::connect(address).await?; // Was TcpStream.
    stream.write_all(b"hello").await?;
    stream.shutdown().await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    assert_eq!(reply, "hello");
    // ANCHOR_END: streams
    Ok(())
}

pub(crate) async fn transports() -> Result<()> {
    // ANCHOR: transports
    let builder = FabricListener::builder().without_provider("shm");
    let listener = builder.bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;

    let stream = FabricStream::builder()
        .provider("tcp")
        .connect(address)
        .await?;
    assert_eq!(stream.transport().to_string(), "tcp");

    // What is forced fails rather than falls back, and the error says why.
    let refusal = FabricStream::builder()
        .provider("shm")
        .connect(address)
        .await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("does not allow it")
    );
    // ANCHOR_END: transports
    Ok(())
}

pub(crate) async fn rolling_upgrade() -> Result<()> {
    // ANCHOR: rolling_upgrade
    let builder = FabricListener::builder().plain_tcp(Duration::from_secs(1));
    let listener = builder.bind("127.0.0.1:0").await?;

    let mut old_client = TcpStream::connect(listener.local_addr()?).await?;
    old_client.write_u32(7).await?;

    let (mut stream, _client) = listener.accept().await?;
    assert!(matches!(stream.transport(), Transport::Plain));
    assert_eq!(stream.read_u32().await?, 7);
    // ANCHOR_END: rolling_upgrade
    Ok(())
}

pub(crate) async fn channels() -> Result<()> {
    let (client, server) = pair().await?;
    // ANCHOR: channels
    let (mut client, mut server) = (Channel::new(client), Channel::new(server));

    client.send("small").await?;
    assert_eq!(server.recv().await?.unwrap(), "small");

    // The receiver reads this one by RMA, so `close` waits until it has.
    let sending = async {
        client.send(vec![7; 8 << 20]).await?;
        client.close().await
    };
    let ((), large) = tokio::try_join!(sending, server.recv())?;
    assert_eq!(large.unwrap().len(), 8 << 20);
    assert_eq!(server.recv().await?, None);
    // ANCHOR_END: channels
    Ok(())
}

/// Answers a unary call with the name of its transport.
struct Teller;

#[tonic::async_trait]
impl Echo for Teller {
    type StreamingStream = Streaming<Payload>;

    async fn unary(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        let link = request.extensions().get::<Link>();
        let link = link.ok_or_else(|| Status::internal("there is no link"))?;
        let data = link.transport().to_string().into();
        Ok(Response::new(Payload { data }))
    }

    async fn streaming(
        &self,
        request: Request<Streaming<Payload>>,
    ) -> Result<Response<Self::StreamingStream>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

pub(crate) async fn tonic() -> Result<()> {
    let service = EchoServer::new(Teller);
    // ANCHOR: tonic
    let listener = FabricListener::bind("127.0.0.1:0").await?;
    let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr()?))?;
    tokio::spawn(Server::builder().serve_with_incoming(service, listener.into_incoming()));

    let connector = FabricConnector::new();
    let mut client = EchoClient::new(endpoint.connect_with_connector(connector.clone()).await?);
    let reply = client.unary(Payload::default()).await?;
    // ANCHOR_END: tonic
    let link = connector.link().context("the connector has no link")?;
    assert_eq!(reply.get_ref().data, link.transport().to_string());
    Ok(())
}

pub(crate) async fn http() -> Result<()> {
    // ANCHOR: http
    let greet = async |ConnectInfo(link): ConnectInfo<Link>| format!("hello, {}", link.peer_addr());
    let routes = axum::Router::new().route("/", axum::routing::get(greet));
    let listener = FabricListener::bind("127.0.0.1:0").await?;
    let uri = format!("http://{}/", listener.local_addr()?).parse()?;
    let service = routes.into_make_service_with_connect_info::<Link>();
    tokio::spawn(axum::serve(listener, service).into_future());

    let client: Client<_, Empty<&[u8]>> =
        Client::builder(TokioExecutor::new()).build(FabricConnector::new());
    let response = client.get(uri).await?;
    let own_address = response.extensions().get::<Link>().unwrap().local_addr();
    assert_eq!(
        response.collect().await?.to_bytes(),
        format!("hello, {own_address}")
    );
    // ANCHOR_END: http
    Ok(())
}

pub(crate) async fn rustls() -> Result<()> {
    let (client, server) = pair().await?;
    let (connector, acceptor) = self_signed("localhost")?;
    // ANCHOR: rustls
    let (mut client, mut server) = tokio::try_join!(
        connector.connect("localhost".try_into()?, client),
        acceptor.accept(server),
    )?;
    // ANCHOR_END: rustls

    // More than the stream's window, so the writer has to wait for the reader.
    let (secret, mut received) = (b"a secret".repeat(300_000), Vec::new());
    let sending = async {
        client.write_all(&secret).await?;
        client.shutdown().await
    };
    tokio::try_join!(sending, server.read_to_end(&mut received))?;
    assert!(received == secret);
    Ok(())
}

pub(crate) async fn rma() -> Result<()> {
    let (mut client, mut server) = pair().await?;
    // ANCHOR: rma
    let region = server.link().register(4096, Access::READ).await?;
    region.copy_from(0, b"bulk data")?;
    server.write_all(&region.remote().to_bytes()).await?;

    let mut handle = [0; RemoteRegion::ENCODED_LEN];
    client.read_exact(&mut handle).await?;
    let remote = RemoteRegion::from_bytes(&handle)?.slice(..9)?;
    let bytes = client
        .link()
        .peer()?
        .read(Vec::with_capacity(9), remote)
        .await?;
    assert_eq!(bytes, b"bulk data");
    // ANCHOR_END: rma
    Ok(())
}

/// A client's end and a server's end.
async fn pair() -> Result<(FabricStream, FabricStream)> {
    let listener = FabricListener::bind("127.0.0.1:0").await?;
    let client = FabricStream::connect(listener.local_addr()?).await?;
    Ok((client, listener.accept().await?.0))
}

/// A server with a new certificate for `name`, and a client that trusts only that.
fn self_signed(name: &str) -> Result<(TlsConnector, TlsAcceptor)> {
    let issued = rcgen::generate_simple_self_signed([name.to_owned()])?;
    let certificate = issued.cert.der().clone();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    #[allow(deprecated, reason = "the backend that rustls prefers needs cmake")]
    let provider = Arc::new(ring::default_provider());
    let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], issued.signing_key.into())?;
    Ok((Arc::new(client).into(), Arc::new(server).into()))
}
