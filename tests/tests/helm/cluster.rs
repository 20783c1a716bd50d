//! A control plane of a test's own: etcd, the API server, and the controllers that the chart's resources need.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use reqwest::{Certificate, Client, Method};
use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;
use tidemark_tests::eventually;

use crate::credentials::Credentials;
use crate::tools::install;

const CONTROLLERS: &str = "deployment,replicaset,job,disruption,garbagecollector,serviceaccount";

/// A loopback address that nothing else uses, so that no port on it is taken.
pub fn private_address() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

/// It is killed when dropped, and its log is shown if the test is failing.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program())), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn exit(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- process {} ends:\n{}",
                self.id(),
                lines[lines.len().saturating_sub(8)..].join("\n")
            );
        }
    }
}

pub struct Cluster {
    url: String,
    token: String,
    client: Client,
    pub kubeconfig: String,
    processes: Vec<Process>,
    _credentials: Credentials,
}

fn server(programs: &Path, folder: &Path, line: &str) -> Process {
    let mut words = line.split_whitespace();
    let mut command = Command::new(programs.join(words.next().unwrap()));
    // etcd 3.4 runs on Arm only when told to.
    Process::spawn(command.args(words).current_dir(folder).env_clear().env("ETCD_UNSUPPORTED_ARCH", "arm64"))
}

impl Cluster {
    pub async fn start() -> Self {
        let (programs, host) = (install("kubernetes").await, private_address());
        let credentials = Credentials::new(host, &[]).await;
        let folder = credentials.folder().to_owned();
        let [etcd, peer, api]: [SocketAddr; 3] =
            [(); 3].map(|()| TcpListener::bind((host, 0)).unwrap()).map(|held| held.local_addr().unwrap());
        let (url, token) = (format!("https://{api}"), format!("{:032x}", fastrand::u128(..)));
        let certificate = folder.join("ca.crt");
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": certificate}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        })
        .to_string();
        std::fs::write(folder.join("kubeconfig"), &kubeconfig).unwrap();
        std::fs::write(folder.join("tokens"), format!("{token},admin,admin,system:masters\n")).unwrap();
        let authority = Certificate::from_pem(&std::fs::read(certificate).unwrap()).unwrap();
        let client = Client::builder().no_proxy().add_root_certificate(authority).build().unwrap();

        let start = |line: &str| server(&programs, &folder, line);
        let processes = vec![
            start(&format!(
                "etcd --data-dir=etcd --listen-client-urls=http://{etcd} --advertise-client-urls=http://{etcd}
                 --listen-peer-urls=http://{peer} --initial-advertise-peer-urls=http://{peer}
                 --initial-cluster=default=http://{peer}"
            )),
            start(&format!(
                "kube-apiserver --etcd-servers=http://{etcd} --bind-address={host} --advertise-address={host}
                 --secure-port={} --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
                 --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens
                 --anonymous-auth=false --service-account-issuer=test --service-account-key-file=server.crt
                 --service-account-signing-key-file=server.key --enable-priority-and-fairness=false",
                api.port()
            )),
        ];
        let mut cluster = Self { url, token, client, kubeconfig, processes, _credentials: credentials };
        eventually("the API server is ready", async || {
            assert!(cluster.processes.iter_mut().all(|process| process.exit().is_none()), "a server stopped");
            let request = cluster.client.get(format!("{}/readyz", cluster.url)).bearer_auth(&cluster.token);
            request.send().await.is_ok_and(|response| response.status().is_success())
        })
        .await;
        cluster.processes.push(start(&format!(
            "kube-controller-manager --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false
             --controllers={CONTROLLERS}"
        )));
        cluster
    }

    /// The status and the body.
    pub async fn send(&self, method: Method, path: &str, body: &Json) -> (u16, Json) {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.client.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token);
        let request = if body.is_null() { request } else { request.header("content-type", kind).json(body) };
        let response = request.send().await.expect("the API server answers");
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub async fn get(&self, path: &str) -> Option<Json> {
        let (status, body) = self.send(Method::GET, path, &Json::Null).await;
        assert!(matches!(status, 200 | 404), "{path}: {body}");
        (status == 200).then_some(body)
    }

    pub async fn list(&self, path: &str) -> Vec<Json> {
        items(&self.get(path).await.unwrap_or_else(|| panic!("{path} is not served"))["items"]).to_vec()
    }

    pub async fn create(&self, path: &str, object: Json) {
        let (status, body) = self.send(Method::POST, path, &object).await;
        assert_eq!(status, 201, "{path}: {body}");
    }

    /// Serves `kind` with a definition that takes any content: the API server judges only its metadata.
    pub async fn stand_in_for(&self, group: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition).await;
        eventually("the definition is served", async || {
            let served = self.get(&format!("/apis/{group}/v1")).await.unwrap_or_default();
            items(&served["resources"]).iter().any(|resource| resource["kind"] == kind)
        })
        .await;
    }
}

/// An absent list is an empty one.
pub fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn text(value: &Json) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn name(object: &Json) -> &str {
    text(&object["metadata"]["name"])
}

pub fn role(object: &Json) -> &str {
    text(&object["metadata"]["labels"]["app.kubernetes.io/component"])
}

pub fn selects(labels: &Json, object: &Json) -> bool {
    labels.as_object().unwrap().iter().all(|(label, value)| object["metadata"]["labels"][label] == *value)
}
