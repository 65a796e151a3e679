import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Prints the property "own", then each URL's body, by both of Java's clients. */
public class Fetch {
    public static void main(String[] urls) throws Exception {
        System.out.println(System.getProperty("own"));
        for (String url : urls) {
            HttpRequest request = HttpRequest.newBuilder(URI.create(url)).build();
            System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
            System.out.println(new String(URI.create(url).toURL().openStream().readAllBytes()));
        }
    }
}
