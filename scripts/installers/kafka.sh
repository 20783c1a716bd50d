# The Kafka broker's and tools' jars, from Maven Central.

fetch_jars() {
    have mvn || apt_install maven
    mkdir "$1"
    cp "$SCRIPTS/pins/kafka.xml" "$1/pom.xml"
    cd "$1" || exit
    mvn --batch-mode --quiet --strict-checksums -DoutputDirectory=. -DincludeScope=runtime \
        org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies ||
        die "Maven could not fetch Kafka; its messages are above"
}

install_kafka() {
    have java || apt_install default-jre-headless
    local major
    major=$(java -version 2>&1 | sed -nE 's/.* version "([0-9]+).*/\1/p')
    ((major >= 17)) || die "Kafka needs Java 17 or later, and the java on PATH is older. Install openjdk-17-jre-headless."
    cached "$CACHE/kafka-$(fingerprint <"$SCRIPTS/pins/kafka.xml")" fetch_jars
}
