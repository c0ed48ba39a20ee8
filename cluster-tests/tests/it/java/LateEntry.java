import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.ZooKeeper;

/**
 * Given a server and a path, makes an ephemeral sequential znode there and prints its path. Each line
 * of input is answered with whether the session is alive.
 */
public class LateEntry {
    public static void main(String[] args) throws Exception {
        var client = new ZooKeeper(args[0], 60_000, event -> {});
        System.out.println(client.create(
                args[1], new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, CreateMode.EPHEMERAL_SEQUENTIAL));
        var input = new BufferedReader(new InputStreamReader(System.in));
        while (input.readLine() != null) {
            System.out.println(client.exists("/", false) != null);
        }
        client.close();
    }
}
