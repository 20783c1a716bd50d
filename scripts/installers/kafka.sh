# The jars of the Kafka broker, its tools and Kafka Connect, from Maven Central.

fetch_jars() {
    have mvn || apt_install maven
    mkdir "$1"
    cp "$SCRIPTS/pins/$2.xml" "$1/pom.xml"
    cd "$1" || exit
    mvn --batch-mode --quiet --strict-checksums -DoutputDirectory=. -DincludeScope=runtime \
        org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies ||
        die "Maven could not fetch the jars of pins/$2.xml; its messages are above"
}

# install_jars kafka|connect
install_jars() {
    have java || apt_install default-jre-headless
    local major
    major=$(java -version 2>&1 | sed -nE 's/.* version "([0-9]+).*/\1/p')
    ((major >= 17)) || die "Kafka needs Java 17 or later, and the java on PATH is older. Install openjdk-17-jre-headless."
    cached "$CACHE/$1-$(fingerprint <"$SCRIPTS/pins/$1.xml")" fetch_jars "$1"
}
